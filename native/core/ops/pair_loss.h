// Losses that compare each element of a prediction with the same element of a target.
#pragma once

#include "core/ops/op.h"
#include "math/focal.h"

namespace warpstep {

struct SmoothL1 {
  Setting beta;

  template <class W>
  WS_INLINE LossTerm<W> operator()(W x, W target) const {
    const W gap = x - target, limit = beta.as<W>();
    if (fabs(gap) < limit) return {W(0.5) * gap * (gap / limit), gap / limit};
    // A gap of 0 or NaN is its own slope.
    return {fabs(gap) - W(0.5) * limit, gap > 0 ? W(1) : gap < 0 ? W(-1) : gap};
  }
};

struct SoftSigmoidFocal {
  FocalSettings settings;

  template <class W>
  WS_INLINE LossTerm<W> operator()(W x, W target) const {
    return softSigmoidFocalTerm(x, target, settings);
  }
};

using WeightTypes = TypeList<float, Bool, Half, BFloat16, double>;

template <class Formula>
struct PairLoss : LossOutputs {
  int64_t size;
  Dense x, target;
  // Optional. Element i has weight number i / weightRun % weightCount.
  Dense weight;
  int64_t weightRun, weightCount;
  Formula formula;

  // Where the weight is 0, nothing that `x` or `target` holds shows.
  template <class W>
  WS_INLINE LossTerm<W> solveElement(int64_t index, W value, W wanted, W elementWeight, W gradFactor) const {
    if (elementWeight == 0) return {};
    const LossTerm<W> term = formula(value, wanted);
    const W factor = elementWeight * sampleFactor<W>(index);
    return {factor * term.loss, factor * gradFactor * term.slope};
  }

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

}  // namespace warpstep
