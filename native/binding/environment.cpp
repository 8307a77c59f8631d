#include "binding/environment.h"

#include <utility>

#include "cpu/runtime/device.h"
#ifdef WARPSTEP_WITH_CUDA
#include "cuda/runtime/device.h"
#endif

namespace warpstep::binding {
namespace {

constexpr size_t kSlotBytes = kSlotCount * kSlotLength * sizeof(double);
constexpr size_t kReportStep = 16 << 20;

std::unique_ptr<Device> openDevice(int index) {
  if (index == kCpuIndex) return std::make_unique<cpu::Device>();
#ifdef WARPSTEP_WITH_CUDA
  try {
    return std::make_unique<cuda::Device>(index);
  } catch (const Error& error) {
    throw Error("ERR_DEVICE_UNAVAILABLE", "cuda:" + std::to_string(index) + " is unusable: " + error.what());
  }
#else
  throw Error("ERR_DEVICE_UNAVAILABLE", "this build has no CUDA back end");
#endif
}

}  // namespace

Device& Environment::device(int index) {
  auto found = devices_.find(index);
  if (found == devices_.end()) found = devices_.emplace(index, openDevice(index)).first;
  return *found->second;
}

double Environment::add(std::shared_ptr<Object> object) {
  objects_.emplace(++lastHandle_, Entry{std::move(object)});
  return double(lastHandle_);
}

Environment::Entry& Environment::find(double handle) {
  require(handle >= 1 && handle <= double(lastHandle_), "expected a handle");
  const auto found = objects_.find(uint64_t(handle));
  if (found == objects_.end()) throw Error("ERR_DISPOSED", "the handle has been released");
  return found->second;
}

void Environment::release(double handle) {
  find(handle).object->close();
  objects_.erase(uint64_t(handle));
}

void Environment::watchOwner(double handle, Napi::Object owner, int64_t weight) {
  Entry& entry = find(handle);
  entry.owner = Napi::Weak(owner);
  entry.weight = weight;
}

int64_t Environment::releaseCollected() {
  std::vector<uint64_t> handles;
  int64_t weight = 0;
  for (const auto& [handle, entry] : objects_) {
    if (entry.owner.IsEmpty()) continue;
    // An owner that was looked at stays alive until its handle scope closes.
    const Napi::HandleScope scope(env_);
    if (!entry.owner.Value().IsEmpty()) continue;
    handles.push_back(handle);
    weight += entry.weight;
  }
  const size_t before = allocatedBytes();
  for (const uint64_t handle : handles) release(double(handle));
  // Lowering the mark further would make each step that forgets a scalar report all its activations anew.
  reportBytes(reportedBytes_ - std::min(reportedBytes_, before - allocatedBytes()));
  return weight;
}

Napi::Float64Array Environment::createSlots() {
  auto buffer = Napi::ArrayBuffer::New(env_, kSlotBytes);
  slots_ = Napi::Persistent(buffer);
  return Napi::Float64Array::New(env_, kSlotCount * kSlotLength, buffer, 0);
}

const double* Environment::slots() {
  void* data = nullptr;
  size_t bytes = 0;
  napi_get_arraybuffer_info(env_, slots_.Value(), &data, &bytes);
  require(bytes == kSlotBytes, "the slots have been detached");
  return static_cast<const double*>(data);
}

Napi::Value Environment::toJs(const Error& error) {
  const auto message = Napi::String::New(env_, error.what());
  if (makeError_.IsEmpty()) return Napi::Error::New(env_, error.what()).Value();
  return makeError_.Call({Napi::String::New(env_, error.code()), message});
}

size_t Environment::allocatedBytes() const {
  size_t bytes = 0;
  for (const auto& [index, device] : devices_) bytes += device->memoryStats().allocatedBytes;
  return bytes;
}

void Environment::reportBytes(size_t bytes) {
  Napi::MemoryManagement::AdjustExternalMemory(env_, int64_t(bytes) - int64_t(std::exchange(reportedBytes_, bytes)));
}

void Environment::noteAllocation() {
  if (allocatedBytes() >= reportedBytes_ + kReportStep) reportBytes(allocatedBytes());
}

void Environment::shutDown() {
  // Closing comes first, since a group lets its queued collectives finish for the sake of the other ranks.
  for (const auto& [handle, entry] : objects_) entry.object->close();
  for (const auto& [index, device] : devices_) device->cancelQueuedWork();
  for (const auto& [index, device] : devices_) {
    for (const auto& event : device->outstandingWork()) ignoringErrors([&] { event->block(); });
  }
  objects_.clear();
  mailbox_.close();
  devices_.clear();
  makeError_.Reset();
  slots_.Reset();
}

}  // namespace warpstep::binding
