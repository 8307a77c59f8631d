#include "core/graph.h"

#include <optional>

#include "core/error.h"

namespace warpstep {

Graph::Graph(Stream& origin) : origin_(share(origin)) { require(!origin.capturing(), "captures cannot be nested"); }

std::shared_ptr<Stream> Graph::addLane() {
  require(state_ == State::Capturing, "the capture has ended");
  auto lane = createLane(lanes_.empty());
  lanes_.push_back(lane);
  if (start_)
    lane->wait(*start_);
  else
    start_ = lane->record();
  return lane;
}

void Graph::retain(Resource& resource) {
  if (retained_.insert(&resource).second) addMember(resource);
}

void Graph::stopCapturing(bool keep) {
  state_ = State::Closed;
  if (lanes_.empty()) return;
  std::optional<Error> failure;
  ignoringErrors([&] {  // a lane that cannot join makes endCapture fail
    for (const auto& lane : lanes_) lanes_.front()->wait(*lane->record());
  });
  try {
    endCapture(*lanes_.front(), keep);
  } catch (...) {
    failure = currentError();
  }
  for (const auto& lane : lanes_) lane->end();
  lanes_.clear();
  if (failure) throw *failure;
}

void Graph::finish() {
  require(state_ == State::Capturing && !lanes_.empty(), "the graph is not being captured");
  stopCapturing(true);
  state_ = State::Ready;
}

void Graph::replay(Stream& stream) {
  if (state_ == State::Closed)
    throw Error("ERR_DISPOSED", "replay: a process group that the graph uses has been closed");
  require(state_ == State::Ready, "the graph is still being captured");
  require(&stream.device() == &device() && !stream.capturing(), "a graph replays on a real stream of its own device");
  stream.use(*this);
  for (const auto& hook : hooks_) hook.before();
  // Before the launch, which may itself wait behind a collective that is stuck.
  for (const auto& hook : hooks_) hook.onceCertain();
  launch(stream);
}

void Graph::close() {
  if (state_ == State::Capturing) ignoringErrors([&] { stopCapturing(false); });
  state_ = State::Closed;
  releaseRecording();
}

}  // namespace warpstep
