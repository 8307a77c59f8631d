// One device as one Node environment sees it: the interface that each back end implements.
#pragma once

#include "core/fault.h"
#include "core/resource.h"

namespace warpstep {

constexpr int kCpuIndex = -1;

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

  // Valid from this point of `stream`; never null, and readable up to the next multiple of 16 bytes.
  std::shared_ptr<Buffer> allocate(Stream& stream, size_t bytes);
  // The same for working memory that a stream keeps between ops, which is counted apart.
  std::shared_ptr<Buffer> allocateScratch(Stream& stream, size_t bytes);
  // Counts memory that was allocated elsewhere.
  std::shared_ptr<Buffer> adopt(std::shared_ptr<Buffer> buffer);
  const MemoryStats& memoryStats() const { return stats_; }
  void resetPeak() { stats_.peakBytes = stats_.allocatedBytes; }
  virtual size_t reservedBytes() = 0;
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
  const std::vector<Stream*>& openStreams() const { return openStreams_; }
  std::shared_ptr<Stream> track(std::shared_ptr<Stream> stream);
  virtual std::shared_ptr<Stream> newStream() = 0;
  // Null when there is no room.
  virtual std::shared_ptr<Buffer> newBuffer(Stream& stream, size_t bytes) = 0;
  // Ends the message about that.
  virtual std::string describeRoom() const { return ""; }

 private:
  friend class Stream;
  void retire(Stream& stream, std::shared_ptr<Event> end);
  std::shared_ptr<Buffer> newBufferOrThrow(Stream& stream, size_t bytes);

  const int index_;
  Faults faults_;
  MemoryStats stats_;
  std::vector<Stream*> openStreams_;
  std::vector<std::shared_ptr<Event>> retiredWork_;
};

}  // namespace warpstep
