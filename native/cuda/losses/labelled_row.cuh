// From the sums over a row to its loss and gradient, for the softmax kernels that take a label for each row.
#pragma once

#include "core/ops/focal.h"
#include "cuda/losses/powers.cuh"

namespace warpstep::cuda {

// Whether each row has one label, and all its other classes have the same target: 0, or what smoothing gives them.
inline bool hasEvenTargets(const SoftmaxFocal& op) {
  return op.hasHardLabels() || (op.isCrossEntropy() && !op.targets && !op.weights.values && op.evenShare.narrow > 0);
}

// For a problem that has even targets.
WS_INLINE bool isSmoothed(const SoftmaxFocal& op) { return op.targetShare.wide != 1; }

// Whether a row's loss follows from its logits and its label alone, with nothing to look up.
inline bool isPlain(const SoftmaxFocal& op) {
  return op.hasHardLabels() && op.isUnweighted() && !op.upstream && !op.givenProbabilities;
}

template <class W>
struct LabelledSums {
  W labelLogit, shift;
  // Of exp(x - shift) over the other classes.
  W others;
  // With smoothing, where the shift is the maximum: of evenShare × (shift - x) over all classes.
  W gaps;
};

// Off the label, the gradient is `other` × exp(x - shift) + `offset`.
template <class W>
struct SolvedRow : SoftmaxRow<W> {
  W offset;
};

// Smoothed cross entropy, from that of the label alone. As the label is summed apart, a confident row does not cancel.
template <class W>
WS_DEVICE SolvedRow<W> solveSmoothed(const SoftmaxFocal& op, int64_t row, LabelledSums<W> sums, W gradFactor) {
  const W share = op.targetShare.as<W>(), even = op.evenShare.as<W>(), rest = even * W(int(op.classes) - 1);
  const auto alone = softmaxRowFromLogits<W>(sums.labelLogit, sums.shift, sums.others, 0, 1, 1);
  const W power = fast::exp(sums.labelLogit - sums.shift);
  const W logTotal = sums.labelLogit == sums.shift ? alone.loss : fast::log(power + sums.others);
  const W loss = (share > 0 ? share * alone.loss : W(0)) + sums.gaps + (even + rest) * logTotal;
  const W weight = op.alpha.as<W>() * op.sampleFactor<W>(row), factor = weight * gradFactor * op.upstreamAt<W>(row);
  const W labelSlope = power * alone.other * rest + (share + even) * alone.label;
  return {{weight * loss, factor * (share + even + rest) * alone.other, factor * labelSlope}, -factor * even};
}

// All zeros for a row that is ignored.
template <class W>
WS_DEVICE SolvedRow<W> solveLabelled(const SoftmaxFocal& op, bool plain, int64_t row, int32_t label,
                                     LabelledSums<W> sums, W gradFactor) {
  if (plain) {
    const auto solved =
        softmaxRowFromLogits(sums.labelLogit, sums.shift, sums.others, op.gamma.as<W>(), op.alpha.as<W>(), gradFactor);
    return {label < 0 ? SoftmaxRow<W>{} : solved, 0};
  }
  if (label < 0) return {};
  if (isSmoothed(op)) return solveSmoothed(op, row, sums, gradFactor);
  return {op.solveRow<W>(row, label, sums.labelLogit, sums.shift, sums.others, gradFactor), 0};
}

}  // namespace warpstep::cuda
