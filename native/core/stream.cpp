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

void Stream::use(Resource& resource) {
  if (graph_) return graph_->retain(resource);
  for (const auto& user : resource.users_) {
    if (user.get() == this) return;
  }
  resource.forgetFinishedUsers();
  resource.beforeFirstUse(*this);
  resource.users_.push_back(share(*this));
  for (const auto& member : resource.members_) use(*member);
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

void Stream::waitForAllocation(Stream& home, uint64_t epoch) {
  const auto awaited = awaitedEpochs_.find(home.id_);
  if (awaited == awaitedEpochs_.end() || awaited->second <= epoch) wait(*home.record());
}

void Stream::close() {
  if (!graph_) end();
}

void Stream::end() {
  if (closed_) return;
  if (!graph_) ignoringErrors([&] { end_ = record(); });
  closed_ = true;
  graph_ = nullptr;
  ignoringErrors([&] { releaseQueue(); });
  device_.retire(*this, end_);
}

}  // namespace warpstep
