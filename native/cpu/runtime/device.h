#pragma once

#include <atomic>

#include "core/device.h"
#include "cpu/runtime/worker.h"

namespace warpstep::cpu {

class Device final : public warpstep::Device {
 public:
  Device();

  std::shared_ptr<warpstep::Graph> createGraph(warpstep::Stream& origin) override;
  void cancelQueuedWork() override { cancelled_ = true; }
  bool isCancelled() const { return cancelled_; }

  // Takes over the worker of a disposed stream, so that disposing does not wait.
  void finishInBackground(std::unique_ptr<Worker> worker);

 private:
  std::shared_ptr<warpstep::Stream> newStream() override;
  void* newBlock(warpstep::Stream& stream, size_t size, bool lastResort) override;
  void freeBlocks(std::vector<Block> blocks, const std::vector<warpstep::Stream*>& users) override;
  std::shared_ptr<void> reserveAddresses(size_t bytes) override;
  std::shared_ptr<void> mapPages(char* address, size_t bytes, bool lastResort) override;
  size_t heldBytes() override { return memoryStats().allocatedBytes + cache().idleBytes(); }

  std::atomic<bool> cancelled_{false};
  std::vector<std::unique_ptr<Worker>> finishing_;
};

// Linux promises more memory than it has, and kills the process that then touches it.
bool fitsInHostMemory(const warpstep::Device& cpu, size_t bytes);
// Cache-line aligned; null when there is no room.
std::shared_ptr<void> allocateHost(size_t bytes);

}  // namespace warpstep::cpu
