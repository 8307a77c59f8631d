#pragma once

#include "core/ops/op.h"
#include "math/nearest.h"

namespace warpstep {

// Both arrays are [outer, rows, columns, inner]: channels-last has the channels as `inner`, and NCHW in `outer`.
// `input` and `output` are named for the forward pass.
struct UpsampleProblem {
  int64_t outer, inner;
  NearestAxis rows, columns;
  Dense input, output;
};

struct UpsampleNearest : UpsampleProblem {
  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

// Writes each element of `input` as the sum of the elements of `output` that read it, or adds that sum to it.
struct UpsampleNearestBackward : UpsampleProblem {
  bool accumulate;

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

}  // namespace warpstep
