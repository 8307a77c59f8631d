#pragma once

#include "cpu/runtime/device.h"

namespace warpstep::cpu {

class Graph;

class Stream final : public warpstep::Stream {
 public:
  explicit Stream(Device& device);
  Stream(Device& device, Graph& graph);
  ~Stream() override { close(); }

  // Queues or records computation. Unlike a task of runOnHost, it is dropped when the environment ends.
  void enqueue(HostTask work);

  // Waits for `leader`, which must itself have waited for all that is queued here.
  void follow(warpstep::Stream& leader);
  // Whether nothing has been queued since, so that `leader` need not wait again.
  bool onlyFollows(const warpstep::Stream& leader) const { return leader_.lock().get() == &leader; }

  void runOnHost(HostTask task) override;
  void upload(void* destination, const void* host, size_t bytes) override;
  void download(void* host, const void* source, size_t bytes) override;

 private:
  std::shared_ptr<Event> recordEvent(bool timed) override;
  void waitForEvent(Event& event) override;
  void releaseQueue() override;
  void push(HostTask task);

  Device& cpu_;
  std::weak_ptr<warpstep::Stream> leader_;
  std::unique_ptr<Worker> worker_;  // null in a capture stream
  std::shared_ptr<std::atomic<size_t>> stagedBytes_ = std::make_shared<std::atomic<size_t>>(0);
};

}  // namespace warpstep::cpu
