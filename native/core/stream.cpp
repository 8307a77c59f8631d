#include "core/stream.h"

#include <algorithm>

#include "core/device.h"
#include "core/graph.h"

namespace warpstep {
namespace {

// Forgetting a wait only costs a repeat of it, so short-lived streams cannot grow the map without end.
constexpr size_t kMaxAwaitedStreams = 256;

}  // namespace

Stream::Stream(Device& device, Graph* graph) : device_(device), graph_(graph), id_(nextId()) {}

Stream& Stream::uncaptured() { return graph_ ? graph_->origin() : *this; }

void Stream::useUntil(Resource& resource, uint64_t epoch) {
  if (graph_) {
    if (!resource.useInCapture(*this, epoch)) graph_->retain(resource);
    return;
  }
  if (resource.extendUse(*this, epoch)) return;
  resource.forgetFinishedUsers();
  resource.beforeFirstUse(*this);
  resource.users_.push_back({share(*this), epoch});
  for (const auto& member : resource.members_) useUntil(*member, epoch);
}

std::shared_ptr<Event> Stream::record(bool timed) {
  if (end_) return end_;
  require(!closed_, "the stream has been disposed");
  auto event = recordEvent(timed);
  event->streamId_ = id_;
  event->epoch_ = ++epoch_;
  event->graphId_ = graph_ ? graph_->id() : 0;
  return event;
}

void Stream::wait(Event& event) {
  require(event.graphId_ == (graph_ ? graph_->id() : 0), "an event cannot cross into or out of a graph capture");
  if (event.streamId_ == id_) return;
  waitForEvent(event);
  if (awaitedEpochs_.size() > kMaxAwaitedStreams) awaitedEpochs_.clear();
  uint64_t& awaited = awaitedEpochs_[event.streamId_];
  awaited = std::max(awaited, event.epoch_);
}

bool Stream::isAfter(StreamPosition position) const {
  if (position.streamId == id_) return true;
  const auto awaited = awaitedEpochs_.find(position.streamId);
  return awaited != awaitedEpochs_.end() && awaited->second > position.epoch;
}

void Stream::waitUntilAfter(Stream& other, StreamPosition position) {
  if (!isAfter(position)) wait(*other.record());
}

void Stream::close() {
  if (!graph_) end();
}

void Stream::end() {
  if (closed_) return;
  if (!graph_) {
    ignoringErrors([&] { device_.cache_.forget(*this); });
    ignoringErrors([&] { end_ = record(); });
  }
  closed_ = true;
  graph_ = nullptr;
  ignoringErrors([&] { releaseQueue(); });
  device_.retire(*this, end_);
}

}  // namespace warpstep
