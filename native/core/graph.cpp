#include "core/graph.h"

#include <optional>

#include "core/error.h"

namespace warpstep {

Graph::Graph(Stream& origin) : origin_(share(origin)) { require(!origin.capturing(), "captures cannot be nested"); }

std::shared_ptr<Stream> Graph::addCaptureStream() {
  require(state_ == State::Capturing, "the capture has ended");
  auto stream = createCaptureStream(streams_.empty());
  streams_.push_back(stream);
  if (start_)
    stream->wait(*start_);
  else
    start_ = stream->record();
  return stream;
}

void Graph::retain(Resource& resource) {
  if (retained_.insert(&resource).second) addMember(resource);
}

void Graph::stopCapturing(bool keep) {
  state_ = State::Closed;
  arena_.reset();
  if (streams_.empty()) return;
  std::optional<Error> failure;
  ignoringErrors([&] {  // a stream that cannot join makes endCapture fail
    for (const auto& stream : streams_) streams_.front()->wait(*stream->record());
  });
  try {
    endCapture(*streams_.front(), keep);
  } catch (...) {
    failure = currentError();
  }
  for (const auto& stream : streams_) stream->end();
  streams_.clear();
  if (failure) throw *failure;
}

void Graph::finish() {
  require(state_ == State::Capturing && !streams_.empty(), "the graph is not being captured");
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
