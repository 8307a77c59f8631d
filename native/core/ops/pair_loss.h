// Losses that compare each element of a prediction with the same element of a target.
#pragma once

#include "core/ops/op.h"
#include "math/focal.h"

namespace warpstep {

// A Formula has `isUsual`, which says whether its settings allow the cheaper term<true>, and `term`.
struct SmoothL1 {
  Setting beta, inverseBeta;

  bool isUsual() const { return true; }
  template <bool Usual, class W>
  WS_INLINE LossTerm<W> term(W x, W target) const {
    const W gap = x - target, limit = beta.as<W>();
    const W slope = gap * fmin(inverseBeta.as<W>(), fast::kLargest<W>);
    // A gap of 0 or NaN is its own sign.
    const W sign = fabs(gap) > 0 ? copysign(W(1), gap) : gap;
    const W quadratic = W(0.5) * gap * slope, linear = fabs(gap) - W(0.5) * limit;
    return {fabs(gap) < limit ? quadratic : linear, fabs(gap) < limit ? slope : sign};
  }
};

struct SoftSigmoidFocal {
  FocalSettings settings;

  bool isUsual() const { return settings.gamma.wide == 2; }
  template <bool Usual, class W>
  WS_INLINE LossTerm<W> term(W x, W target) const {
    return softSigmoidFocalTerm<Usual>(x, target, settings);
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

  // The weight includes the sample's factor. Where it is 0, nothing that `x` or `target` holds shows.
  template <bool Usual = false, class W>
  WS_INLINE LossTerm<W> solveElement(W value, W wanted, W elementWeight, W gradFactor) const {
    const LossTerm<W> term = formula.template term<Usual>(value, wanted);
    const W loss = elementWeight * term.loss, grad = elementWeight * gradFactor * term.slope;
    return {elementWeight == 0 ? W(0) : loss, elementWeight == 0 ? W(0) : grad};
  }

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

}  // namespace warpstep
