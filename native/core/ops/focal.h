#pragma once

#include "core/ops/op.h"
#include "math/focal.h"

namespace warpstep {

struct SigmoidFocal : FocalProblem {
  // The loss and gradient of one element, given the weight of its row. `positive` is for the label's column.
  template <bool Squared, class W>
  WS_INLINE SigmoidTerm<W> solveElement(W x, bool positive, W rowWeight, W gradFactor) const {
    const auto term = sigmoidFocalTerm<Squared>(positive ? -x : x, gamma.as<W>());
    const W balance = rowWeight * (positive ? alpha : oneMinusAlpha).as<W>();
    return {balance * term.loss, (positive ? -balance : balance) * gradFactor * term.slope};
  }

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

struct SoftmaxFocal : FocalProblem {
  bool givenProbabilities;

  // The label is valid. With probabilities, `max` and `others` are not used.
  template <class W>
  WS_INLINE SoftmaxRow<W> solveRow(int64_t row, int32_t label, W labelValue, W max, W others, W gradFactor) const {
    const W rowWeight = alpha.as<W>() * weightOf<W>(label), rowFactor = gradFactor * upstreamAt<W>(row);
    return givenProbabilities ? softmaxRowFromProbability(labelValue, gamma.as<W>(), rowWeight, rowFactor)
                              : softmaxRowFromLogits(labelValue, max, others, gamma.as<W>(), rowWeight, rowFactor);
  }

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

struct CountPositives {
  int64_t count, classes;
  Dense labels, out;

  WS_INLINE bool isPositive(int64_t index) const {
    const int64_t label = Integers::load<int64_t>(labels.data, labels.dtype, index);
    return label >= 0 && label < classes;
  }

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

}  // namespace warpstep
