// How a running kernel reports bad data without stopping the device. The next read or synchronize throws it.
#pragma once

#include "math/portable.h"

namespace warpstep {

// Worded in core/fault_messages.cpp.
enum class FaultKind : int32_t {
  SigmoidLabel,  // position: row; value: label; limit: classes
  SoftmaxLabel,  // the same
  Index,         // position: place in the indices; value: index; limit: rows
  AdamStep,      // value: the step count
  BoxLabel,      // position: image; value: label; limit: classes
  Diverged,      // value: steps skipped in a row
};

struct FaultRecord {
  enum State : int32_t { Empty, Claimed, Filled };
  int32_t state;
  FaultKind kind;
  int64_t position, value, limit;
};

struct FaultSink {
  FaultRecord* record;

  // The first fault stays; later ones are dropped until it has been thrown.
  WS_INLINE void raise(FaultKind kind, int64_t position, int64_t value, int64_t limit) const {
#ifdef __CUDA_ARCH__
    volatile int32_t* state = &record->state;
    if (*state != FaultRecord::Empty) return;
    if (atomicCAS(&record->state, FaultRecord::Empty, FaultRecord::Claimed) != FaultRecord::Empty) return;
#else
    if (!__sync_bool_compare_and_swap(&record->state, FaultRecord::Empty, FaultRecord::Claimed)) return;
#endif
    record->kind = kind;
    record->position = position;
    record->value = value;
    record->limit = limit;
#ifdef __CUDA_ARCH__
    __threadfence_system();
    atomicExch(&record->state, FaultRecord::Filled);
#else
    __atomic_store_n(&record->state, FaultRecord::Filled, __ATOMIC_RELEASE);
#endif
  }
};

}  // namespace warpstep
