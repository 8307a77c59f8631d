#include "cpu/runtime/device.h"

#include <sys/sysinfo.h>

#include <algorithm>
#include <cstdlib>

#include "cpu/runtime/graph.h"
#include "cpu/runtime/stream.h"

namespace warpstep::cpu {
namespace {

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
  void* data = nullptr;
  if (posix_memalign(&data, 64, roundUp(std::max<size_t>(bytes, 1), 16)) != 0) return nullptr;
  return {data, free};
}

Device::Device() : warpstep::Device(kCpuIndex, std::make_shared<FaultRecord>()) {}

std::shared_ptr<warpstep::Stream> Device::newStream() { return std::make_shared<Stream>(*this); }

std::shared_ptr<warpstep::Graph> Device::createGraph(warpstep::Stream& origin) {
  return std::make_shared<Graph>(origin);
}

std::shared_ptr<Buffer> Device::newBuffer(warpstep::Stream&, size_t bytes) {
  if (!fitsInHostMemory(*this, bytes)) return nullptr;
  auto memory = allocateHost(bytes);
  return memory ? std::make_shared<Buffer>(*this, memory.get(), bytes, memory) : nullptr;
}

void Device::finishInBackground(std::unique_ptr<Worker> worker) {
  finishing_.push_back(std::move(worker));
  const auto idle = [](const auto& finishing) { return finishing->isIdle(); };
  finishing_.erase(std::remove_if(finishing_.begin(), finishing_.end(), idle), finishing_.end());
}

}  // namespace warpstep::cpu
