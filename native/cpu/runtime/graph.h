#pragma once

#include "core/graph.h"
#include "cpu/runtime/stream.h"

namespace warpstep::cpu {

// The recorded tasks, run in the order of recording.
class Graph final : public warpstep::Graph {
 public:
  using warpstep::Graph::Graph;
  ~Graph() override { close(); }

  void append(HostTask work) { tasks_->push_back(std::move(work)); }

 private:
  std::shared_ptr<warpstep::Stream> createCaptureStream(bool) override {
    return std::make_shared<Stream>(static_cast<Device&>(device()), *this);
  }
  void endCapture(warpstep::Stream&, bool) override {}
  void launch(warpstep::Stream& stream) override {
    // Replays share their buffers, so like CUDA's they take turns whichever streams they are on.
    if (lastReplay_) stream.wait(*lastReplay_);
    static_cast<Stream&>(stream).enqueue([tasks = tasks_] {
      for (const auto& task : *tasks) task();
    });
    lastReplay_ = stream.record();
  }
  void releaseRecording() override { tasks_.reset(); }

  std::shared_ptr<std::vector<HostTask>> tasks_ = std::make_shared<std::vector<HostTask>>();
  std::shared_ptr<Event> lastReplay_;
};

}  // namespace warpstep::cpu
