#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <vector>

namespace warpstep {

// A flag that is set once, from any thread.
class Latch {
 public:
  using Clock = std::chrono::steady_clock;

  void open() {
    std::vector<std::function<void()>> callbacks;
    {
      std::lock_guard lock(mutex_);
      open_ = true;
      openedAt_ = Clock::now();
      callbacks.swap(callbacks_);
      opened_.notify_all();
    }
    for (auto& callback : callbacks) callback();
  }

  bool isOpen() {
    std::lock_guard lock(mutex_);
    return open_;
  }

  // Returns the time at which it opened.
  Clock::time_point wait() {
    std::unique_lock lock(mutex_);
    opened_.wait(lock, [&] { return open_; });
    return openedAt_;
  }

  // Returns whether it is open.
  bool waitFor(Clock::duration limit) {
    std::unique_lock lock(mutex_);
    return opened_.wait_for(lock, limit, [&] { return open_; });
  }

  void whenOpen(std::function<void()> callback) {
    {
      std::lock_guard lock(mutex_);
      if (!open_) return callbacks_.push_back(std::move(callback));
    }
    callback();
  }

 private:
  std::mutex mutex_;
  std::condition_variable opened_;
  bool open_ = false;
  Clock::time_point openedAt_;
  std::vector<std::function<void()>> callbacks_;
};

}  // namespace warpstep
