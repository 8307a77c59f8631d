// Ops that rescale each row by its own statistics.
#pragma once

#include "core/ops/op.h"

namespace warpstep {

// Along the middle dim of [outer, length, inner]. The arrays are dense, but for x's outer stride. `out` may be x.
struct Softmax {
  int64_t outer, length, inner, outerStride;
  bool logarithm;
  Dense x, out;

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

// The same for its gradient, from its result y. Here the outer stride is gradOutput's.
struct SoftmaxBackward {
  int64_t outer, length, inner, outerStride;
  bool logarithm;
  Dense gradOutput, y, out;

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

// `weight` and `bias` are optional, and of x's dtype or the wide one. `statistics`, if given, is wide and gets each
// row's mean and 1 / sqrt(variance + eps).
struct LayerNorm {
  int64_t rows, length;
  double eps;
  Dense x, weight, bias, out, statistics;

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

// `gradParameters` is optional and wide: the weight's gradient, and then the bias's.
struct LayerNormBackward {
  int64_t rows, length;
  Dense x, gradOutput, weight, statistics, gradInput, gradParameters;

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

}  // namespace warpstep
