#include "core/fault.h"

#include <utility>

namespace warpstep {
namespace {

Error describe(const FaultRecord& fault) {
  const auto position = std::to_string(fault.position), value = std::to_string(fault.value),
             limit = std::to_string(fault.limit);
  switch (fault.kind) {
    case FaultKind::SigmoidLabel:
      return {"ERR_INVALID_LABEL", "sigmoidFocalLoss: expected labels to be at most " + limit +
                                       " (the number of classes, for background), got " + value + " in row " +
                                       position};
    case FaultKind::SoftmaxLabel:
      return {"ERR_INVALID_LABEL", "softmaxFocalLoss: expected labels to be below " + limit +
                                       " (the number of classes), got " + value + " in row " + position};
    case FaultKind::Index:
      return {"ERR_INVALID_ARGUMENT",
              "indexSelect: expected indices to be in [0, " + limit + "), got " + value + " at position " + position};
    case FaultKind::AdamStep:
      return {"ERR_INVALID_ARGUMENT", "adamStep: expected step to be at least 1, got " + value};
    case FaultKind::Diverged:
      break;
  }
  return {"ERR_DIVERGED", "step: " + value + " steps in a row were skipped because their gradients were not finite"};
}

}  // namespace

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
