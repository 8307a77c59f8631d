#include "cpu/runtime/device.h"

#include <sys/mman.h>
#include <sys/sysinfo.h>

#include <algorithm>
#include <cstdlib>

#include "cpu/runtime/graph.h"
#include "cpu/runtime/stream.h"

namespace warpstep::cpu {
namespace {

// How much freed memory may wait for queued work before the caller does.
constexpr size_t kMostPendingBytes = 128 << 20;
constexpr size_t kMostIdleBytes = size_t(1) << 30;

void* allocateAligned(size_t size) {
  void* data = nullptr;
  return posix_memalign(&data, 64, size) == 0 ? data : nullptr;
}

struct OwnedBlocks {
  std::vector<Block> blocks;

  ~OwnedBlocks() {
    for (const Block& block : blocks) free(block.data);
  }
};

size_t machineBytes() {
  static const size_t bytes = [] {
    struct sysinfo machine{};
    sysinfo(&machine);
    return (size_t(machine.totalram) + machine.totalswap) * machine.mem_unit;
  }();
  return bytes;
}

}  // namespace

bool fitsInHostMemory(const warpstep::Device& cpu, size_t bytes) {
  return cpu.memoryStats().allocatedBytes + bytes <= machineBytes();
}

std::shared_ptr<void> allocateHost(size_t bytes) {
  void* data = allocateAligned(roundUp(std::max<size_t>(bytes, 1), 16));
  return data ? std::shared_ptr<void>(data, free) : nullptr;
}

Device::Device() : warpstep::Device(kCpuIndex, std::make_shared<FaultRecord>()) {
  limits_ = {machineBytes(), std::min(kMostIdleBytes, machineBytes() / 8)};
}

std::shared_ptr<warpstep::Stream> Device::newStream() { return std::make_shared<Stream>(*this); }

std::shared_ptr<warpstep::Graph> Device::createGraph(warpstep::Stream& origin) {
  return std::make_shared<Graph>(origin);
}

void* Device::newBlock(warpstep::Stream&, size_t size, bool) {
  waitForFrees(kMostPendingBytes);
  return fitsInHostMemory(*this, size + cache().idleBytes()) ? allocateAligned(size) : nullptr;
}

void Device::freeBlocks(std::vector<Block> blocks, const std::vector<warpstep::Stream*>& users) {
  size_t bytes = 0;
  for (const Block& block : blocks) bytes += block.size;
  auto owned = std::make_shared<OwnedBlocks>();
  owned->blocks = std::move(blocks);
  freeAfter(users, std::move(owned), bytes);
}

std::shared_ptr<void> Device::reserveAddresses(size_t bytes) {
  void* range = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (range == MAP_FAILED) return nullptr;
  return {range, [bytes](void* unused) { munmap(unused, bytes); }};
}

std::shared_ptr<void> Device::mapPages(char* address, size_t bytes, bool) {
  waitForFrees(kMostPendingBytes);
  if (!fitsInHostMemory(*this, bytes + cache().idleBytes()) || mprotect(address, bytes, PROT_READ | PROT_WRITE) != 0)
    return nullptr;
  return {address, [bytes](void* unused) { madvise(unused, bytes, MADV_DONTNEED); }};
}

void Device::finishInBackground(std::unique_ptr<Worker> worker) {
  finishing_.push_back(std::move(worker));
  const auto idle = [](const auto& finishing) { return finishing->isIdle(); };
  finishing_.erase(std::remove_if(finishing_.begin(), finishing_.end(), idle), finishing_.end());
}

}  // namespace warpstep::cpu
