#pragma once

#include <atomic>
#include <functional>
#include <list>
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

// A device's late errors. The first from its kernels, and the first from each other source, are kept until taken.
class Faults {
 public:
  // Whether the program has been given a source's error, by a read or in some other way. It is given it only once.
  using Told = std::shared_ptr<std::atomic<bool>>;

  // `record` is host memory that the device's kernels can write.
  explicit Faults(std::shared_ptr<void> record);

  FaultSink sink() const { return {record()}; }
  // From any thread: a failure of host code that ran on a stream.
  void report(const Error& error, Told told = nullptr);
  // The same for an error that stands once the device has set `flag`, if it does so while anyone else holds it.
  void reportOnceSet(std::shared_ptr<const int32_t> flag, const Error& error, Told told);

  // A task that takes every error found so far. `late` gets the first, and the others' messages if their codes differ.
  // Run in stream order, it keeps a read from throwing the faults of work that was queued after it.
  std::function<void()> collectInto(LateError late);

 private:
  struct Report {
    Error error;
    Told told;
    std::shared_ptr<const int32_t> condition;
  };

  FaultRecord* record() const { return static_cast<FaultRecord*>(record_.get()); }
  void takeAll(std::optional<Error>& late);

  std::shared_ptr<void> record_;
  std::mutex mutex_;
  std::list<Report> reports_;
};

}  // namespace warpstep
