#include "cuda/runtime/pinned.h"

#include <map>
#include <mutex>

#include "cuda/runtime/check.h"
#include "math/portable.h"

namespace warpstep::cuda {
namespace {

constexpr size_t kSmallestBlock = 4096, kBlockStep = size_t(32) << 20, kMaxCachedBytes = size_t(1) << 30;

// Pinning is slow and unpinning waits for the device, so blocks are kept for reuse.
struct Cache {
  std::mutex mutex;
  std::multimap<size_t, void*> blocks;
  size_t bytes = 0;

  void put(size_t size, void* block) {
    std::lock_guard lock(mutex);
    blocks.emplace(size, block);
    bytes += size;
  }

  void* take(size_t size) {
    std::lock_guard lock(mutex);
    const auto found = blocks.find(size);
    if (found == blocks.end()) return nullptr;
    bytes -= size;
    return blocks.extract(found).mapped();
  }

  void emptyIfOver(size_t limit) {
    std::multimap<size_t, void*> unused;
    {
      std::lock_guard lock(mutex);
      if (bytes <= limit) return;
      unused.swap(blocks);
      bytes = 0;
    }
    for (const auto& [size, block] : unused) succeeded(cudaFreeHost(block));
  }
};

size_t blockSize(size_t bytes) {
  if (bytes > kBlockStep) return roundUp(bytes, kBlockStep);
  size_t size = kSmallestBlock;
  while (size < bytes) size *= 2;
  return size;
}

}  // namespace

std::shared_ptr<void> tryAllocatePinned(size_t bytes) {
  // Never destroyed: callbacks may still return blocks while the process exits.
  static Cache& cache = *new Cache;
  const size_t size = blockSize(bytes);
  void* block = cache.take(size);
  if (!block) {
    cache.emptyIfOver(kMaxCachedBytes);
    if (!succeeded(cudaHostAlloc(&block, size, cudaHostAllocPortable | cudaHostAllocMapped))) return nullptr;
  }
  return {block, [size](void* unused) { cache.put(size, unused); }};
}

std::shared_ptr<void> allocatePinned(size_t bytes) {
  if (auto block = tryAllocatePinned(bytes)) return block;
  check(cudaStreamQuery(cudaStreamPerThread));  // a failed device is the likelier cause
  throw Error("ERR_OUT_OF_MEMORY", "could not page-lock " + std::to_string(bytes) + " bytes of host memory");
}

}  // namespace warpstep::cuda
