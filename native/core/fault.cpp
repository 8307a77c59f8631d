#include "core/fault.h"

#include <utility>

namespace warpstep {

Faults::Faults(std::shared_ptr<void> record) : record_(std::move(record)) { *this->record() = {}; }

void Faults::report(const Error& error, std::shared_ptr<std::atomic<bool>> told) {
  std::lock_guard lock(mutex_);
  if (reported_ && !(told_ && *told_)) return;
  reported_ = error;
  told_ = std::move(told);
}

std::function<void()> Faults::collectInto(LateError late) {
  return [this, late = std::move(late)] {
    std::lock_guard lock(mutex_);
    if (!*late) *late = take();
  };
}

std::optional<Error> Faults::take() {
  FaultRecord& fault = *record();
  if (__atomic_load_n(&fault.state, __ATOMIC_ACQUIRE) == FaultRecord::Filled) {
    Error error = describe(fault);
    __atomic_store_n(&fault.state, FaultRecord::Empty, __ATOMIC_RELEASE);
    return error;
  }
  if (reported_ && told_ && told_->exchange(true)) reported_.reset();
  return std::exchange(reported_, std::nullopt);
}

}  // namespace warpstep
