#pragma once

#include <unordered_set>

#include "core/capture_arena.h"

namespace warpstep {

// Work recorded once and replayed. It is recorded through capture streams, made for this capture alone, so that no real
// stream is ever in capture mode and memory can be allocated and freed on those at any time.
class Graph : public Resource {
 public:
  explicit Graph(Stream& origin);

  uint64_t id() const { return id_; }
  Device& device() const { return origin_->device(); }
  Stream& origin() const { return *origin_; }

  // The first one begins the capture; later ones branch from its start.
  std::shared_ptr<Stream> addCaptureStream();
  // Only while capturing.
  CaptureArena& arena() { return *arena_; }
  void retain(Resource& resource);
  struct ReplayHook {
    // May throw to refuse the replay.
    std::function<void()> before;
    std::function<void()> onceCertain;
  };
  void onEachReplay(ReplayHook hook) { hooks_.push_back(std::move(hook)); }
  // Joins the capture streams and makes the graph ready to replay.
  void finish();
  void replay(Stream& stream);
  // Abandons a capture, or frees a finished graph. Replays already queued still run.
  void close() override;

 protected:
  virtual std::shared_ptr<Stream> createCaptureStream(bool first) = 0;
  virtual void endCapture(Stream& first, bool keep) = 0;
  virtual void launch(Stream& stream) = 0;
  virtual void releaseRecording() = 0;

 private:
  enum class State { Capturing, Ready, Closed };
  void stopCapturing(bool keep);

  const uint64_t id_ = nextId();
  State state_ = State::Capturing;
  std::shared_ptr<Stream> origin_;
  std::vector<std::shared_ptr<Stream>> streams_;
  std::shared_ptr<CaptureArena> arena_ = std::make_shared<CaptureArena>(*this);
  std::shared_ptr<Event> start_;
  std::unordered_set<Resource*> retained_;
  std::vector<ReplayHook> hooks_;
};

}  // namespace warpstep
