// One device as one Node environment sees it: the interface that each back end implements.
#pragma once

#include <deque>

#include "core/block_cache.h"
#include "core/fault.h"

namespace warpstep {

constexpr int kCpuIndex = -1;
// The unit in which a capture maps memory, which is a GPU's page.
constexpr size_t kPageBytes = 2 << 20;

struct MemoryStats {
  size_t allocatedBytes = 0, peakBytes = 0, scratchBytes = 0;
};

class Device {
 public:
  Device(int index, std::shared_ptr<void> faultRecord) : index_(index), faults_(std::move(faultRecord)) {}
  virtual ~Device() = default;

  int index() const { return index_; }
  bool isCpu() const { return index_ == kCpuIndex; }
  std::string name() const { return isCpu() ? "cpu" : "cuda:" + std::to_string(index_); }

  Faults& faults() { return faults_; }
  // Throws the device's own failure, or else what a read has collected.
  virtual void throwLateError(const LateError& late);

  // Valid from this point of `stream`; never null, and readable up to the next multiple of 16 bytes. In a capture,
  // the memory may serve earlier tensors of each replay, unless it is to be `untouched`.
  std::shared_ptr<Buffer> allocate(Stream& stream, size_t bytes, bool untouched = false);
  // Working memory that a stream keeps between ops, which is counted apart and shared with no tensor.
  std::shared_ptr<Buffer> allocateScratch(Stream& stream, size_t bytes);
  // Counts memory that was allocated elsewhere.
  std::shared_ptr<Buffer> adopt(std::shared_ptr<Buffer> buffer);
  const MemoryStats& memoryStats() const { return stats_; }
  void resetPeak() { stats_.peakBytes = stats_.allocatedBytes; }
  size_t reservedBytes();
  BlockCache& cache() { return cache_; }
  // Frees the memory that was only waiting for work that has now finished.
  void freeFinished();
  [[noreturn]] void throwOutOfMemory(size_t bytes) const;

  std::shared_ptr<Stream> createStream() { return track(newStream()); }
  virtual std::shared_ptr<Graph> createGraph(Stream& origin) = 0;
  // The present end of every stream, disposed ones included.
  std::vector<std::shared_ptr<Event>> outstandingWork();
  // Runs a copy of `task` at the present end of each of them.
  void afterOutstandingWork(const HostTask& task);
  // The environment is ending: work that has not started need not run.
  virtual void cancelQueuedWork() {}

 protected:
  std::shared_ptr<Stream> track(std::shared_ptr<Stream> stream);
  virtual std::shared_ptr<Stream> newStream() = 0;

  struct Limits {
    size_t totalBytes = 0;
    // The most that the cache may keep.
    size_t idleBytes = 0;
  };
  const Limits& limits() const { return limits_; }
  Limits limits_;

  // These three give null when there is no room. A last resort comes after `returnIdleMemory`, and may be slow.
  virtual void* newBlock(Stream& stream, size_t size, bool lastResort) = 0;
  virtual std::shared_ptr<void> reserveAddresses(size_t bytes) = 0;
  virtual std::shared_ptr<void> mapPages(char* address, size_t bytes, bool lastResort) = 0;
  // Frees them after the work that `users` have queued.
  virtual void freeBlocks(std::vector<Block> blocks, const std::vector<Stream*>& users) = 0;
  // The streams are idle, so the back end can hand what it keeps to the system.
  virtual void trim() {}
  // What the back end holds now, apart from the memory given to `freeAfter`.
  virtual size_t heldBytes() = 0;
  size_t mappedBytes() const { return mappedBytes_; }

  // Drops `memory`, on this thread, some time after the work that `users` have queued.
  void freeAfter(const std::vector<Stream*>& users, std::shared_ptr<void> memory, size_t bytes);
  // Blocks until no more than `bytes` of such memory are left.
  void waitForFrees(size_t bytes);
  // Ends the message about that.
  virtual std::string describeRoom() const { return ""; }

 private:
  friend class BlockCache;
  friend class CaptureArena;
  friend class Stream;
  struct PendingFree {
    std::vector<std::shared_ptr<Event>> after;
    std::shared_ptr<void> memory;
    size_t bytes;
  };

  void retire(Stream& stream, std::shared_ptr<Event> end);
  std::shared_ptr<Buffer> newBuffer(Stream& stream, size_t bytes, bool untouched);
  void countAllocation(size_t bytes);
  size_t bytesInUse() const { return stats_.allocatedBytes + stats_.scratchBytes; }
  // Waits for the device, and gives the system all the memory that is kept only for reuse.
  void returnIdleMemory();

  const int index_;
  Faults faults_;
  MemoryStats stats_;
  BlockCache cache_{*this};
  size_t mappedBytes_ = 0, pendingBytes_ = 0;
  std::deque<PendingFree> pendingFrees_;
  std::vector<Stream*> openStreams_;
  std::vector<std::shared_ptr<Event>> retiredWork_;
};

}  // namespace warpstep
