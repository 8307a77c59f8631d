#include "cuda/runtime/device.h"

#include "cuda/runtime/graph.h"
#include "cuda/runtime/pinned.h"
#include "cuda/runtime/stream.h"
#include "cuda/runtime/virtual_memory.h"

namespace warpstep::cuda {
namespace {

constexpr size_t kMostCallbackStreams = 8;

std::shared_ptr<void> faultRecordOf(int index) {
  check(cudaSetDevice(index));
  return allocatePinned(sizeof(FaultRecord));
}

}  // namespace

Device::Device(int index)
    : warpstep::Device(index, faultRecordOf(index)),
      properties_(readProperties(index)),
      pool_(index),
      freeing_(createStreamHandle()) {
  // The driver can lend the pool's idle memory to other threads and libraries, but not the cache's.
  limits_ = {pool_.totalBytesOnCard(), pool_.totalBytesOnCard() / 4};
}

Device::~Device() {
  ignoringErrors([&] { activate(index()); });
  blas.reset();
  callbacks_.push_back(freeing_);
  for (cudaStream_t stream : callbacks_) {
    succeeded(cudaStreamSynchronize(stream));
    succeeded(cudaStreamDestroy(stream));
  }
}

void Device::throwLateError(const LateError& late) {
  const cudaError_t status = cudaStreamQuery(freeing_);
  if (status != cudaErrorNotReady) check(status);
  warpstep::Device::throwLateError(late);
}

cudaStream_t Device::callbackStream() {
  for (cudaStream_t stream : callbacks_) {
    const cudaError_t status = cudaStreamQuery(stream);
    if (succeeded(status) || status != cudaErrorNotReady) return stream;
  }
  if (callbacks_.size() < kMostCallbackStreams) {
    activate(index());
    callbacks_.push_back(createStreamHandle());
  }
  return callbacks_.back();
}

std::string Device::describeRoom() const {
  return "; the card has " + std::to_string(pool_.freeBytesOnCard()) + " of " +
         std::to_string(pool_.totalBytesOnCard()) + " bytes free";
}

std::shared_ptr<warpstep::Stream> Device::newStream() {
  activate(index());
  return std::make_shared<Stream>(*this, createStreamHandle(), Stream::Ownership::Ours, nullptr);
}

std::shared_ptr<warpstep::Stream> Device::wrapStream(cudaStream_t handle) {
  return track(std::make_shared<Stream>(*this, handle, Stream::Ownership::Borrowed, nullptr));
}

std::shared_ptr<warpstep::Graph> Device::createGraph(warpstep::Stream& origin) {
  return std::make_shared<Graph>(origin);
}

void* Device::newBlock(warpstep::Stream& stream, size_t size, bool lastResort) {
  const cudaStream_t handle = static_cast<Stream&>(stream).handle();
  return lastResort ? pool_.allocateAsLastResort(handle, size) : pool_.allocate(handle, size);
}

void Device::freeBlocks(std::vector<Block> blocks, const std::vector<warpstep::Stream*>& users) {
  activate(index());
  const bool hasOneUser = users.size() == 1 && !users[0]->isClosed();
  if (!hasOneUser) {
    for (warpstep::Stream* user : users)
      check(cudaStreamWaitEvent(freeing_, static_cast<Event&>(*user->record()).handle()));
  }
  const cudaStream_t stream = hasOneUser ? static_cast<Stream*>(users[0])->handle() : freeing_;
  for (const Block& block : blocks) check(cudaFreeAsync(block.data, stream));
}

std::shared_ptr<void> Device::reserveAddresses(size_t bytes) { return reserveDeviceAddresses(index(), bytes); }

std::shared_ptr<void> Device::mapPages(char* address, size_t bytes, bool lastResort) {
  if (lastResort && !pool_.cardHasRoomFor(bytes)) return nullptr;
  return mapDevicePages(index(), address, bytes);
}

void Device::trim() {
  activate(index());
  check(cudaStreamSynchronize(freeing_));
  pool_.releaseUnused();
}

}  // namespace warpstep::cuda
