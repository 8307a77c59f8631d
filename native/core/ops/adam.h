#pragma once

#include "core/ops/op.h"
#include "math/adam_control.h"

namespace warpstep {

struct AdamTensors : TableView<AdamEntry> {
  bool anyNarrow, anyWide;
};

// Σ (grad / lossScale)², for ranks that each hold a part of the gradients.
struct AdamMeasure {
  AdamTensors tensors;
  AdamState state;
  double* out;

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

// A whole optimizer step: measure (unless `measured` is given), decide, update.
struct AdamOptimizerStep {
  AdamTensors tensors;
  AdamControl control;
  const double* measured;

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

struct AdamSingleStep {
  AdamTensors tensors;
  AdamRequest request;

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

}  // namespace warpstep
