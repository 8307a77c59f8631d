#include "core/parallel.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <numeric>
#include <thread>
#include <vector>

#include "math/portable.h"

namespace warpstep {
namespace {

// These loops are bound by memory, which more threads than this do not speed up.
constexpr int kMaxThreads = 8;

struct Job {
  const int64_t count, grain;
  const std::function<void(int64_t, int64_t)>& body;
  std::atomic<int64_t> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr failure{};

  void work() {
    try {
      for (int64_t begin; (begin = next.fetch_add(grain)) < count;) body(begin, std::min(count, begin + grain));
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  }
};

class Pool {
 public:
  Pool() {
    cpu_set_t cores;
    const int threads = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : kMaxThreads;
    for (int i = 1; i < std::min(threads, kMaxThreads); ++i) std::thread([this] { serve(); }).detach();
  }

  // The pool helps one caller at a time; others work alone.
  void run(Job& job) {
    std::unique_lock lock(mutex_);
    const bool helped = !busy_;
    if (helped) {
      busy_ = true;
      job_ = &job;
      posted_.notify_all();
    }
    lock.unlock();
    job.work();
    if (!helped) return;
    lock.lock();
    job_ = nullptr;
    left_.wait(lock, [&] { return helpers_ == 0; });
    busy_ = false;
  }

 private:
  void serve() {
    std::unique_lock lock(mutex_);
    for (;;) {
      posted_.wait(lock, [&] { return job_ != nullptr; });
      Job* job = job_;
      ++helpers_;
      lock.unlock();
      job->work();
      lock.lock();
      job_ = nullptr;
      if (--helpers_ == 0) left_.notify_one();
    }
  }

  std::mutex mutex_;
  std::condition_variable posted_, left_;
  Job* job_ = nullptr;
  bool busy_ = false;
  int helpers_ = 0;
};

}  // namespace

void parallelFor(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) {
  if (count <= 0) return;
  if (count <= grain) return body(0, count);
  // Never destroyed: streams may still be working while the process exits.
  static Pool& pool = *new Pool;
  Job job{count, grain, body};
  pool.run(job);
  if (job.failure) std::rethrow_exception(job.failure);
}

double parallelSum(int64_t count, int64_t grain, const std::function<double(int64_t, int64_t)>& body) {
  std::vector<double> sums(divideUp(count, grain));
  parallelFor(count, grain, [&](int64_t begin, int64_t end) { sums[begin / grain] = body(begin, end); });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

void parallelCopy(void* destination, const void* source, size_t bytes) {
  parallelFor(bytes, 1 << 19, [&](int64_t begin, int64_t end) {
    memcpy(static_cast<char*>(destination) + begin, static_cast<const char*>(source) + begin, end - begin);
  });
}

}  // namespace warpstep
