#pragma once

#include <algorithm>
#include <future>
#include <list>
#include <utility>

#include "core/graph.h"
#include "group/session.h"

namespace warpstep {

namespace cpu {
std::unique_ptr<group::Transport> createTransport();
}
namespace cuda {
std::unique_ptr<group::Transport> createTransport(warpstep::Device& device, const group::Endpoint& hub);
// Loads NCCL, from `path` unless that is empty.
int ncclVersion(const std::string& path);
}  // namespace cuda

// JavaScript's handle on a session, with the graphs and background calls that must end before it does.
class Group final : public Object {
 public:
  Group(Device& device, std::shared_ptr<group::Session> session) : device_(device), session_(std::move(session)) {}
  ~Group() override { close(); }

  group::Session& session() const { return *session_; }

  void beginConnecting() { require(!std::exchange(connecting_, true), "the group is already connected"); }

  void launch(Stream& stream, const Collective& collective) {
    require(&stream.device() == &device_, "the group and the stream are on different devices");
    if (Graph* graph = stream.capturing()) {
      graphs_.remove_if([](const auto& known) { return known.expired(); });
      if (graphs_.empty() || graphs_.back().lock().get() != graph) beginGraph(stream, *graph);
      graph->onEachReplay({[] {}, [session = session_] { session->countLaunch(); }});
    } else {
      session_->expectHealthy();
      session_->countLaunch();
    }
    session_->transport().launch(*session_, stream, collective);
  }

  // Runs `call`, which must not throw, on a thread of its own.
  void inBackground(std::function<void()> call) {
    calls_.remove_if(
        [](const auto& pending) { return pending.wait_for(std::chrono::seconds(0)) == std::future_status::ready; });
    calls_.push_back(
        std::async(std::launch::async, [call = std::move(call)]() mutable { std::exchange(call, nullptr)(); }));
  }

  // NCCL cannot be torn down while a graph that uses it exists.
  void dropGraphs() {
    for (const auto& known : std::exchange(graphs_, {})) {
      if (const auto graph = known.lock()) graph->close();
    }
  }

  // The session's destructor waits for the abort, so at the end of a script every group starts its own first.
  void close() override {
    dropGraphs();
    session_->leave();
  }

 private:
  void beginGraph(Stream& lane, Graph& graph) {
    const uint64_t number = ++graphCount_;
    graphs_.push_back(share(graph));
    graph.onEachReplay({[session = session_] { session->expectHealthy(); },
                        [session = session_, number] { session->sequence().noteReplay(number); }});
    session_->transport().compareGraphs(*session_, lane, number);
  }

  Device& device_;
  std::shared_ptr<group::Session> session_;
  bool connecting_ = false;
  uint64_t graphCount_ = 0;
  std::list<std::weak_ptr<Graph>> graphs_;
  // Last, so that they end before the session that they use.
  std::list<std::future<void>> calls_;
};

}  // namespace warpstep
