#include "cuda/runtime/device.h"

#include <algorithm>

#include "cuda/runtime/graph.h"
#include "cuda/runtime/pinned.h"
#include "cuda/runtime/stream.h"

namespace warpstep::cuda {
namespace {

constexpr size_t kMostCallbackStreams = 8;

size_t blockSize(size_t bytes) { return roundUp(std::max<size_t>(bytes, 1), 16); }

class PoolBuffer final : public Buffer {
 public:
  PoolBuffer(Stream& home, void* data, size_t bytes) : Buffer(home, data, bytes) {}
  ~PoolBuffer() override {
    ignoringErrors([&] { release(); });
  }

 private:
  void release() {
    auto& home = static_cast<Stream&>(*home_);
    if (!home.isClosed() && (users_.empty() || (users_.size() == 1 && users_[0] == home_))) {
      return home.cache().put(data(), blockSize(bytes()));
    }
    const cudaStream_t freeing = home.gpu().freeingStream();
    if (std::find(users_.begin(), users_.end(), home_) == users_.end()) users_.push_back(home_);
    for (const auto& user : users_) check(cudaStreamWaitEvent(freeing, static_cast<Event&>(*user->record()).handle()));
    activate(device().index());
    check(cudaFreeAsync(data(), freeing));
  }
};

std::shared_ptr<void> faultRecordOf(int index) {
  check(cudaSetDevice(index));
  return allocatePinned(sizeof(FaultRecord));
}

}  // namespace

Device::Device(int index)
    : warpstep::Device(index, faultRecordOf(index)),
      properties_(readProperties(index)),
      pool_(index),
      freeing_(createStreamHandle()) {}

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

std::shared_ptr<Buffer> Device::newBuffer(warpstep::Stream& anyStream, size_t bytes) {
  if (bytes > pool_.totalBytesOnCard()) return nullptr;
  auto& stream = static_cast<Stream&>(anyStream);
  const size_t size = blockSize(bytes);
  void* data = stream.cache().take(size);
  if (!data) data = pool_.allocate(stream.handle(), size);
  if (!data) {
    // The last resort is to wait: memory that was freed on other streams becomes usable when they get there.
    for (warpstep::Stream* open : openStreams()) static_cast<Stream*>(open)->cache().flush();
    for (const auto& event : outstandingWork()) event->block();
    check(cudaStreamSynchronize(freeing_));
    data = pool_.allocateAsLastResort(stream.handle(), size);
  }
  return data ? std::make_shared<PoolBuffer>(stream, data, bytes) : nullptr;
}

}  // namespace warpstep::cuda
