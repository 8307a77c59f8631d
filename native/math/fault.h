// How a running kernel reports bad data without stopping the device. The next read or synchronize throws it.
#pragma once

#include "math/named_enum.h"
#include "math/portable.h"

namespace warpstep {

// Worded in core/fault_messages.cpp.
enum class FaultKind : int32_t {
  SigmoidLabel,  // position: row; value: label; limit: classes
  SoftmaxLabel,  // the same
  Index,         // position: place in the indices; value: index; limit: rows
  AdamStep,      // value: the step count
  BoxLabel,      // position: image; value: label; limit: classes
  Diverged,      // position, limit: 1 + a parameter's place and group, or 0; value: steps skipped in a row
};

// The public ops that can meet a bad label, spelt as messages name them.
WS_NAMED_ENUM(LabelledLoss, sigmoidFocalLoss, sigmoidFocalLossWithGrad, softmaxFocalLoss, softmaxFocalLossWithGrad,
              crossEntropy, crossEntropyWithGrad)

struct FaultRecord {
  enum State : int32_t { Empty, Claimed, Filled };
  int32_t state;
  FaultKind kind;
  int64_t position, value, limit;
  LabelledLoss caller;  // of SigmoidLabel and SoftmaxLabel
};

struct FaultSink {
  FaultRecord* record;

  // The first fault stays; later ones are dropped until it has been thrown.
  WS_INLINE void raise(FaultKind kind, int64_t position, int64_t value, int64_t limit, LabelledLoss caller = {}) const {
    const auto fill = [&] {
      record->kind = kind;
      record->position = position;
      record->value = value;
      record->limit = limit;
      record->caller = caller;
    };
#ifdef __CUDA_ARCH__
    // The record is host memory, where accesses cross the bus one after another. So one thread at a time goes there,
    // holding a lock in device memory. A thread that finds it held for this record drops its fault, which would have
    // come second anyway.
    static unsigned long long lock;
    const auto own = reinterpret_cast<unsigned long long>(record);
    unsigned lowerLanes;
    asm("mov.u32 %0, %%lanemask_lt;" : "=r"(lowerLanes));
    if ((__activemask() & lowerLanes) != 0 || *static_cast<volatile unsigned long long*>(&lock) == own) return;
    const unsigned long long holder = atomicCAS(&lock, 0, own);
    if (holder == own) return;
    if (*static_cast<volatile int32_t*>(&record->state) == FaultRecord::Empty &&
        atomicCAS(&record->state, FaultRecord::Empty, FaultRecord::Claimed) == FaultRecord::Empty) {
      fill();
      __threadfence_system();
      atomicExch(&record->state, FaultRecord::Filled);
    }
    if (holder == 0) atomicExch(&lock, 0);
#else
    if (__atomic_load_n(&record->state, __ATOMIC_RELAXED) != FaultRecord::Empty) return;
    if (!__sync_bool_compare_and_swap(&record->state, FaultRecord::Empty, FaultRecord::Claimed)) return;
    fill();
    __atomic_store_n(&record->state, FaultRecord::Filled, __ATOMIC_RELEASE);
#endif
  }
};

}  // namespace warpstep
