#include "cuda/runtime/memory_pool.h"

#include <algorithm>
#include <cstdint>

namespace warpstep::cuda {
namespace {

bool wasGranted(cudaError_t status) {
  if (status != cudaErrorMemoryAllocation) check(status);
  return succeeded(status);
}

// The driver can find more than it reports as free: in this process's other pools, or in the system's page cache.
bool driverCanFind(size_t bytes) {
  void* trial = nullptr;
  if (!wasGranted(cudaMalloc(&trial, bytes))) return false;
  check(cudaFree(trial));
  return true;
}

}  // namespace

MemoryPool::MemoryPool(int device) : device_(device) {
  activate(device);
  int supported = 0;
  check(cudaDeviceGetAttribute(&supported, cudaDevAttrMemoryPoolsSupported, device));
  if (!supported) {
    throw Error("ERR_DEVICE_UNAVAILABLE",
                "it has no CUDA memory pools, as on a time-sliced vGPU. Have unified memory enabled for the vGPU, use "
                "a GPU that is passed through whole, or set WARPSTEP_DEVICE=cpu");
  }
  size_t freeBytes = 0;
  check(cudaMemGetInfo(&freeBytes, &totalBytes_));

  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location = {cudaMemLocationTypeDevice, device};
  check(cudaMemPoolCreate(&handle_, &properties));
  uint64_t keepEverything = UINT64_MAX;
  check(cudaMemPoolSetAttribute(handle_, cudaMemPoolAttrReleaseThreshold, &keepEverything));
}

void* MemoryPool::allocate(cudaStream_t stream, size_t bytes) {
  activate(device_);
  return cardHasFree(growthFor(bytes)) ? request(stream, bytes) : nullptr;
}

void* MemoryPool::allocateAsLastResort(cudaStream_t stream, size_t bytes) {
  activate(device_);
  return cardHasRoomFor(growthFor(bytes)) ? request(stream, bytes) : nullptr;
}

bool MemoryPool::cardHasRoomFor(size_t bytes) const { return cardHasFree(bytes) || driverCanFind(bytes); }

size_t MemoryPool::freeBytesOnCard() const {
  activate(device_);
  size_t freeBytes = 0, totalBytes = 0;
  check(cudaMemGetInfo(&freeBytes, &totalBytes));
  return freeBytes;
}

size_t MemoryPool::attribute(cudaMemPoolAttr which) const {
  uint64_t bytes = 0;
  check(cudaMemPoolGetAttribute(handle_, which, &bytes));
  return bytes;
}

// The least that the pool must take from the card.
size_t MemoryPool::growthFor(size_t bytes) const {
  const size_t needed = attribute(cudaMemPoolAttrUsedMemCurrent) + bytes;
  return needed - std::min(needed, reservedBytes());
}

void* MemoryPool::request(cudaStream_t stream, size_t bytes) {
  void* data = nullptr;
  if (wasGranted(cudaMallocFromPoolAsync(&data, bytes, handle_, stream))) return data;
  releaseUnused();
  return nullptr;
}

}  // namespace warpstep::cuda
