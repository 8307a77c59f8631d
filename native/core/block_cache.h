#pragma once

#include <unordered_map>
#include <vector>

#include "core/resource.h"

namespace warpstep {

struct Block {
  void* data;
  size_t size;
};

// Memory for work that is called rather than captured. A freed block is kept for the next request of its size on the
// same stream, since a trip to CUDA's pool costs as much as a launch, and fresh pages on the CPU more than most ops.
class BlockCache {
 public:
  explicit BlockCache(Device& device) : device_(device) {}

  // Valid from this point of `stream`; null when there is no room.
  std::shared_ptr<Buffer> allocate(Stream& stream, size_t bytes);
  size_t idleBytes() const { return idleBytes_; }
  // Frees the blocks whose sizes have gone unused for longest.
  void shrinkTo(size_t bytes);
  // Frees all but a few blocks, so that other threads and libraries can have the memory.
  void rest();
  void forget(Stream& stream);

 private:
  class CachedBuffer;
  using Key = std::pair<Stream*, size_t>;
  struct Hash {
    size_t operator()(const Key& key) const { return reinterpret_cast<uintptr_t>(key.first) ^ key.second; }
  };
  struct Bin {
    std::vector<void*> blocks;
    uint64_t lastUsed = 0;
  };

  void* take(Stream& stream, size_t size);
  void* takeNew(Stream& stream, size_t size);
  void put(Stream& stream, Block block);
  void freeBins(const std::vector<Key>& keys, size_t bytesToKeep);

  Device& device_;
  std::unordered_map<Key, Bin, Hash> bins_;
  size_t idleBytes_ = 0, busyBytes_ = 0, mostBusyBytes_ = 0;
  uint64_t clock_ = 0;
};

}  // namespace warpstep
