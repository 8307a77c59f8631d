#pragma once

#include "core/ops/op.h"
#include "math/focal.h"

namespace warpstep {

// One label for each row of logits.
struct Labels {
  Dense values;
  // Labels from 0 up to here are valid: the classes, and for sigmoid the background.
  int64_t limit;
  int64_t ignoreIndex;

  WS_INLINE int64_t at(int64_t row) const { return Integers::load<int64_t>(values.data, values.dtype, row); }
  WS_INLINE bool counts(int64_t label) const { return uint64_t(label) < uint64_t(limit) && label != ignoreIndex; }
};

struct ClassWeights {
  Dense values;  // optional
  int64_t count;

  template <class W>
  WS_INLINE W of(int64_t label) const {
    return label >= 0 && label < count ? Floats::load<W>(values.data, values.dtype, label) : W(1);
  }
};

// The logits are [rows / inner, classes, inner]. With `inner` 1 a row's classes are neighbours; otherwise each class
// is a plane, as in [N, C, H, W].
struct FocalProblem : LossOutputs, FocalSettings {
  int64_t rows, classes, inner;
  // Elements left unused after each row, as by a padded vocabulary. Only with `inner` 1.
  int64_t logitGap, gradGap;
  Dense logits;
  Labels labels;
  ClassWeights weights;
  LabelledLoss caller;
  FaultSink faults;

  // Where a row's first class is, in an array without gaps.
  WS_INLINE int64_t startOf(int64_t row) const {
    return inner == 1 ? row * classes : row + row / inner * inner * (classes - 1);
  }

  template <class T>
  WS_INLINE const T* logitsOf(int64_t start, int64_t row) const {
    return logits.as<T>() + (start + row * logitGap);
  }
  // Null if there is no gradient.
  template <class T>
  WS_INLINE T* gradOf(int64_t start, int64_t row) const {
    return grad ? grad.as<T>() + (start + row * gradGap) : nullptr;
  }

  // -1 for a row to ignore: one whose label is negative, `ignoreIndex`, or too large, which is also reported.
  WS_INLINE int32_t checked(int64_t label, int64_t row) const {
    if (labels.counts(label)) return int32_t(label);
    if (label >= 0 && label != labels.ignoreIndex) {
      const FaultKind kind = labels.limit > classes ? FaultKind::SigmoidLabel : FaultKind::SoftmaxLabel;
      faults.raise(kind, row, label, classes, caller);
    }
    return -1;
  }
  WS_INLINE int32_t labelOf(int64_t row) const { return checked(labels.at(row), row); }

  template <class W>
  WS_INLINE W rowWeight(int64_t row, int32_t label) const {
    return weights.of<W>(label) * sampleFactor<W>(row);
  }
  // Whether every row that counts weighs 1.
  bool isUnweighted() const { return !weights.values && !sampleNormalizers; }
};

struct SigmoidFocal : FocalProblem {
  // The loss and gradient of one element, given the weight of its row. `positive` is for the label's column.
  template <bool Squared, class W>
  WS_INLINE LossTerm<W> solveElement(W x, bool positive, W weight, W gradFactor) const {
    const W u = positive ? -x : x;
    const auto term = sigmoidFocalTerm<Squared>(u, u > 0, *this);
    const W balance = weight * (positive ? alpha : negativeAlpha).as<W>();
    return {balance * term.loss, (positive ? -balance : balance) * gradFactor * term.slope};
  }

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

struct SoftmaxFocal : FocalProblem {
  bool givenProbabilities;
  // In place of labels: each row's distribution over the classes, laid out like logits without gaps.
  Dense targets;
  // A class's target is targetShare × its own + evenShare, which is label smoothing.
  Setting targetShare, evenShare;

  // Whether each row's whole target is on one class.
  bool hasHardLabels() const { return !targets && targetShare.wide == 1; }
  bool isCrossEntropy() const { return gamma.wide == 0 && !givenProbabilities; }

  // The label is valid. With probabilities, `max` and `others` are not used.
  template <class W>
  WS_INLINE SoftmaxRow<W> solveRow(int64_t row, int32_t label, W labelValue, W max, W others, W gradFactor) const {
    const W weight = alpha.as<W>() * rowWeight<W>(row, label), rowFactor = gradFactor * upstreamAt<W>(row);
    return givenProbabilities ? softmaxRowFromProbability(labelValue, gamma.as<W>(), weight, rowFactor)
                              : softmaxRowFromLogits(labelValue, max, others, gamma.as<W>(), weight, rowFactor);
  }

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

// The sum of the weights of the labels that count.
struct CountLabels {
  int64_t rows;
  Labels labels;
  ClassWeights weights;
  Dense out;

  WS_INLINE void storeTotal(double total) const { WideFloats::store(out.data, out.dtype, 0, total); }

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

}  // namespace warpstep
