#include "core/device.h"

#include <algorithm>

namespace warpstep {

void Device::throwLateError(const LateError& late) {
  if (*late) throw Error(**late);
}

void Device::throwOutOfMemory(size_t bytes) const {
  throw Error("ERR_OUT_OF_MEMORY", name() + " is out of memory: asked for " + std::to_string(bytes) + " bytes with " +
                                       std::to_string(stats_.allocatedBytes + stats_.scratchBytes) + " bytes in use" +
                                       describeRoom());
}

std::shared_ptr<Buffer> Device::newBufferOrThrow(Stream& stream, size_t bytes) {
  Stream& home = stream.uncaptured();
  require(!home.isClosed(), "the stream has been disposed");
  auto buffer = newBuffer(home, bytes);
  if (!buffer) throwOutOfMemory(bytes);
  return buffer;
}

std::shared_ptr<Buffer> Device::allocate(Stream& stream, size_t bytes) {
  return adopt(newBufferOrThrow(stream, bytes));
}

std::shared_ptr<Buffer> Device::adopt(std::shared_ptr<Buffer> buffer) {
  buffer->countedIn_ = &stats_.allocatedBytes;
  stats_.allocatedBytes += buffer->bytes();
  stats_.peakBytes = std::max(stats_.peakBytes, stats_.allocatedBytes);
  return buffer;
}

std::shared_ptr<Buffer> Device::allocateScratch(Stream& stream, size_t bytes) {
  auto buffer = newBufferOrThrow(stream, bytes);
  buffer->countedIn_ = &stats_.scratchBytes;
  stats_.scratchBytes += bytes;
  return buffer;
}

std::shared_ptr<Stream> Device::track(std::shared_ptr<Stream> stream) {
  openStreams_.push_back(stream.get());
  return stream;
}

void Device::retire(Stream& stream, std::shared_ptr<Event> end) {
  openStreams_.erase(std::remove(openStreams_.begin(), openStreams_.end(), &stream), openStreams_.end());
  const auto done = [](const auto& event) { return event->done(); };
  retiredWork_.erase(std::remove_if(retiredWork_.begin(), retiredWork_.end(), done), retiredWork_.end());
  if (end) retiredWork_.push_back(std::move(end));
}

std::vector<std::shared_ptr<Event>> Device::outstandingWork() {
  auto events = retiredWork_;
  for (Stream* stream : openStreams_) events.push_back(stream->record());
  return events;
}

void Device::afterOutstandingWork(const HostTask& task) {
  for (const auto& event : retiredWork_) event->notify(task);
  for (Stream* stream : openStreams_) stream->runOnHost(task);
}

}  // namespace warpstep
