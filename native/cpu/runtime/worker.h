#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "core/fault.h"
#include "core/stream.h"

namespace warpstep::cpu {

// A thread that runs tasks in order. What a task throws becomes a late error of the device.
class Worker {
 public:
  explicit Worker(Faults& faults) : faults_(faults), thread_([this] { serve(); }) {}
  // Waits for the queue to empty.
  ~Worker();

  // Waits while the queue is full.
  void push(HostTask task);
  bool isIdle();

 private:
  void serve();

  Faults& faults_;
  std::mutex mutex_;
  std::condition_variable pushed_, drained_;
  std::deque<HostTask> tasks_;
  bool running_ = false;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace warpstep::cpu
