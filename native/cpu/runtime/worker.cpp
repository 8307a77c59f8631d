#include "cpu/runtime/worker.h"

namespace warpstep::cpu {
namespace {

// About as far as a caller can run ahead of a CUDA stream.
constexpr size_t kQueueDepth = 1024;

}  // namespace

Worker::~Worker() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  pushed_.notify_one();
  thread_.join();
}

void Worker::push(HostTask task) {
  std::unique_lock lock(mutex_);
  drained_.wait(lock, [&] { return tasks_.size() < kQueueDepth; });
  tasks_.push_back(std::move(task));
  pushed_.notify_one();
}

bool Worker::isIdle() {
  std::lock_guard lock(mutex_);
  return tasks_.empty() && !running_;
}

void Worker::serve() {
  std::unique_lock lock(mutex_);
  for (;;) {
    pushed_.wait(lock, [&] { return stopping_ || !tasks_.empty(); });
    if (tasks_.empty()) return;
    HostTask task = std::move(tasks_.front());
    tasks_.pop_front();
    running_ = true;
    drained_.notify_one();
    lock.unlock();
    try {
      task();
    } catch (...) {
      faults_.report(currentError());
    }
    task = nullptr;
    lock.lock();
    running_ = false;
  }
}

}  // namespace warpstep::cpu
