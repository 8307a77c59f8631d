#include "cpu/runtime/stream.h"

#include "core/latch.h"
#include "core/parallel.h"
#include "cpu/runtime/graph.h"

namespace warpstep::cpu {
namespace {

// How much uploaded data may wait in the queue before the caller does.
constexpr size_t kMaxStagedBytes = size_t(256) << 20;

class LatchEvent final : public Event {
 public:
  const std::shared_ptr<Latch> latch = std::make_shared<Latch>();

  bool done() override { return latch->isOpen(); }
  void block() override { latch->wait(); }
  void notify(HostTask task) override { latch->whenOpen(std::move(task)); }
  double millisecondsSince(Event& start) override {
    auto* first = dynamic_cast<LatchEvent*>(&start);
    require(first != nullptr, "the events belong to different devices");
    return std::chrono::duration<double, std::milli>(latch->wait() - first->latch->wait()).count();
  }
};

}  // namespace

Stream::Stream(Device& device)
    : warpstep::Stream(device, nullptr), cpu_(device), worker_(std::make_unique<Worker>(device.faults())) {}

Stream::Stream(Device& device, Graph& graph) : warpstep::Stream(device, &graph), cpu_(device) {}

void Stream::push(HostTask task) {
  leader_.reset();
  worker_->push(std::move(task));
}

void Stream::follow(warpstep::Stream& leader) {
  wait(*leader.record());
  leader_ = share(leader);
}

void Stream::enqueue(HostTask work) {
  if (capturing()) return static_cast<Graph*>(capturing())->append(std::move(work));
  push([&cpu = cpu_, work = std::move(work)] {
    if (!cpu.isCancelled()) work();
  });
}

void Stream::runOnHost(HostTask task) {
  require(!capturing(), "host work cannot be captured");
  push(std::move(task));
}

void Stream::upload(void* destination, const void* host, size_t bytes) {
  require(!capturing(), "an upload cannot be captured");
  if (*stagedBytes_ > kMaxStagedBytes) record()->block();
  if (worker_->isIdle()) return parallelCopy(destination, host, bytes);
  auto staged = allocateHost(bytes);
  if (!staged) cpu_.throwOutOfMemory(bytes);
  parallelCopy(staged.get(), host, bytes);
  *stagedBytes_ += bytes;
  enqueue([=, stagedBytes = stagedBytes_] {
    parallelCopy(destination, staged.get(), bytes);
    *stagedBytes -= bytes;
  });
}

void Stream::download(void* host, const void* source, size_t bytes) {
  runOnHost([=] { parallelCopy(host, source, bytes); });
}

std::shared_ptr<Event> Stream::recordEvent(bool) {
  auto event = std::make_shared<LatchEvent>();
  if (capturing() || worker_->isIdle())
    event->latch->open();
  else
    worker_->push([latch = event->latch] { latch->open(); });
  return event;
}

// Capture streams record into one list in program order, which already honours every wait among them.
void Stream::waitForEvent(Event& event) {
  if (capturing() || event.done()) return;
  auto passed = std::make_shared<Latch>();
  event.notify([passed] { passed->open(); });
  push([passed] { passed->wait(); });
}

void Stream::releaseQueue() {
  if (worker_) cpu_.finishInBackground(std::move(worker_));
}

}  // namespace warpstep::cpu
