#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>

#include "core/error.h"
#include "math/fault.h"

namespace warpstep {

// A device's late errors: the first one found is kept until it is taken.
class Faults {
 public:
  // `record` is host memory that the device's kernels can write.
  explicit Faults(std::shared_ptr<void> record);

  FaultSink sink() const { return {record(), readings_}; }
  // From any thread: a failure of host code that ran on a stream.
  // It is dropped if `told` is set by the time it would be thrown, and sets `told` if it is thrown.
  void report(const Error& error, std::shared_ptr<std::atomic<bool>> told = nullptr);

  // Called when a read is queued; its result goes to `take` when that read is done.
  uint64_t beginReading() { return readings_++; }
  std::optional<Error> take(uint64_t reading);

 private:
  FaultRecord* record() const { return static_cast<FaultRecord*>(record_.get()); }

  std::shared_ptr<void> record_;
  uint64_t readings_ = 0;
  std::mutex mutex_;
  std::optional<Error> reported_;
  std::shared_ptr<std::atomic<bool>> told_;
};

}  // namespace warpstep
