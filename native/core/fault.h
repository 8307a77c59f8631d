#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>

#include "core/error.h"
#include "math/fault.h"

namespace warpstep {

Error describe(const FaultRecord& fault);

// Where a read finds the late error that it is to throw, if any.
using LateError = std::shared_ptr<std::optional<Error>>;
inline LateError noLateError() { return std::make_shared<std::optional<Error>>(); }

// A device's late errors: the first one found is kept until it is taken.
class Faults {
 public:
  // `record` is host memory that the device's kernels can write.
  explicit Faults(std::shared_ptr<void> record);

  FaultSink sink() const { return {record()}; }
  // From any thread: a failure of host code that ran on a stream. It is dropped if `told` is set by the time it would
  // be taken, and sets `told` if it is taken.
  void report(const Error& error, std::shared_ptr<std::atomic<bool>> told = nullptr);

  // A task that moves the error into `late`. Run in stream order, it keeps a read from throwing the faults of work
  // that was queued after it.
  std::function<void()> collectInto(LateError late);

 private:
  FaultRecord* record() const { return static_cast<FaultRecord*>(record_.get()); }
  std::optional<Error> take();

  std::shared_ptr<void> record_;
  std::mutex mutex_;
  std::optional<Error> reported_;
  std::shared_ptr<std::atomic<bool>> told_;
};

}  // namespace warpstep
