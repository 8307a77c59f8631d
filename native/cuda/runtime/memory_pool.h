#pragma once

#include "cuda/runtime/check.h"

namespace warpstep::cuda {

// CUDA's stream-ordered pool, told to keep what is freed. Given a request that does not fit, that pool takes all the
// card's free memory before it fails, and keeps it too, so such requests are held back from it.
class MemoryPool {
 public:
  explicit MemoryPool(int device);
  MemoryPool(const MemoryPool&) = delete;
  ~MemoryPool() { succeeded(cudaMemPoolDestroy(handle_)); }

  // Null when there is no room.
  void* allocate(cudaStream_t stream, size_t bytes);
  // A second try. This and the next may wait for the whole device.
  void* allocateAsLastResort(cudaStream_t stream, size_t bytes);
  bool cardHasRoomFor(size_t bytes) const;
  void releaseUnused() { check(cudaMemPoolTrimTo(handle_, 0)); }

  size_t reservedBytes() const { return attribute(cudaMemPoolAttrReservedMemCurrent); }
  size_t freeBytesOnCard() const;
  size_t totalBytesOnCard() const { return totalBytes_; }

 private:
  size_t attribute(cudaMemPoolAttr which) const;
  size_t growthFor(size_t bytes) const;
  bool cardHasFree(size_t bytes) const { return bytes == 0 || bytes <= freeBytesOnCard(); }
  void* request(cudaStream_t stream, size_t bytes);

  const int device_;
  size_t totalBytes_ = 0;
  cudaMemPool_t handle_ = nullptr;
};

}  // namespace warpstep::cuda
