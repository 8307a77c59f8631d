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
  releaseUnused();
  const size_t growth = growthFor(bytes);
  return cardHasFree(growth) || driverCanFind(growth) ? request(stream, bytes) : nullptr;
}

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
