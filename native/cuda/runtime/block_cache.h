#pragma once

#include <unordered_map>
#include <vector>

#include "cuda/runtime/check.h"

namespace warpstep::cuda {

// Small blocks that one stream has freed and may reuse at once. A trip to CUDA's pool costs as much as a launch.
class BlockCache {
 public:
  BlockCache(int device, cudaStream_t stream) : device_(device), stream_(stream) {}

  void* take(size_t size) {
    const auto found = blocks_.find(size);
    if (found == blocks_.end() || found->second.empty()) return nullptr;
    void* block = found->second.back();
    found->second.pop_back();
    bytes_ -= size;
    return block;
  }

  void put(void* block, size_t size) {
    if (size > kLargestBlock) return release(block);
    if (bytes_ + size > kMaxBytes || blocks_.size() > kMaxSizes) flush();
    blocks_[size].push_back(block);
    bytes_ += size;
  }

  void flush() {
    const auto blocks = std::move(blocks_);
    blocks_.clear();
    bytes_ = 0;
    for (const auto& [size, sameSize] : blocks) {
      for (void* block : sameSize) release(block);
    }
  }

 private:
  static constexpr size_t kLargestBlock = 4 << 20, kMaxBytes = 64 << 20, kMaxSizes = 1024;

  void release(void* block) {
    activate(device_);
    check(cudaFreeAsync(block, stream_));
  }

  int device_;
  cudaStream_t stream_;
  std::unordered_map<size_t, std::vector<void*>> blocks_;
  size_t bytes_ = 0;
};

}  // namespace warpstep::cuda
