#include "core/device.h"

#include <algorithm>

#include "core/graph.h"

namespace warpstep {

void Device::throwLateError(const LateError& late) {
  if (*late) throw Error(**late);
}

void Device::throwOutOfMemory(size_t bytes) const {
  throw Error("ERR_OUT_OF_MEMORY", name() + " is out of memory: asked for " + std::to_string(bytes) + " bytes with " +
                                       std::to_string(bytesInUse()) + " bytes in use" + describeRoom());
}

std::shared_ptr<Buffer> Device::newBuffer(Stream& stream, size_t bytes, bool untouched) {
  require(!stream.isClosed(), "the stream has been disposed");
  if (bytes > limits_.totalBytes) throwOutOfMemory(bytes);
  freeFinished();
  Graph* graph = stream.capturing();
  auto buffer = graph ? graph->arena().allocate(stream, bytes, untouched) : cache_.allocate(stream, bytes);
  if (!buffer) throwOutOfMemory(bytes);
  return buffer;
}

std::shared_ptr<Buffer> Device::allocate(Stream& stream, size_t bytes, bool untouched) {
  auto buffer = newBuffer(stream, bytes, untouched);
  // A capture counts its memory as a whole.
  return stream.capturing() ? buffer : adopt(std::move(buffer));
}

void Device::countAllocation(size_t bytes) {
  stats_.allocatedBytes += bytes;
  stats_.peakBytes = std::max(stats_.peakBytes, stats_.allocatedBytes);
}

std::shared_ptr<Buffer> Device::adopt(std::shared_ptr<Buffer> buffer) {
  buffer->countedIn_ = &stats_.allocatedBytes;
  countAllocation(buffer->bytes());
  return buffer;
}

std::shared_ptr<Buffer> Device::allocateScratch(Stream& stream, size_t bytes) {
  auto buffer = newBuffer(stream.uncaptured(), bytes, false);
  buffer->countedIn_ = &stats_.scratchBytes;
  stats_.scratchBytes += bytes;
  return buffer;
}

size_t Device::reservedBytes() {
  freeFinished();
  return heldBytes() + pendingBytes_;
}

void Device::freeAfter(const std::vector<Stream*>& users, std::shared_ptr<void> memory, size_t bytes) {
  PendingFree pending{{}, std::move(memory), bytes};
  for (Stream* user : users) pending.after.push_back(user->record());
  pendingFrees_.push_back(std::move(pending));
  pendingBytes_ += bytes;
  freeFinished();
}

void Device::freeFinished() {
  for (; !pendingFrees_.empty(); pendingFrees_.pop_front()) {
    const auto& events = pendingFrees_.front().after;
    if (!std::all_of(events.begin(), events.end(), [](const auto& event) { return event->done(); })) return;
    pendingBytes_ -= pendingFrees_.front().bytes;
  }
}

void Device::waitForFrees(size_t bytes) {
  for (; pendingBytes_ > bytes; freeFinished()) {
    for (const auto& event : pendingFrees_.front().after) event->block();
  }
}

void Device::returnIdleMemory() {
  cache_.shrinkTo(0);
  for (const auto& event : outstandingWork()) event->block();
  waitForFrees(0);
  trim();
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
