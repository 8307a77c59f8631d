// Focal loss and its gradient, in forms that neither overflow nor cancel.
#pragma once

#include "math/fast.h"
#include "math/fault.h"
#include "math/operand.h"

namespace warpstep {

// A setting in both precisions: left to convert it, a kernel does so again and again to save a register.
struct Setting {
  double wide;
  float narrow;

  Setting(double value = 0) : wide(value), narrow(float(value)) {}
  template <class W>
  WS_INLINE W as() const {
    if constexpr (std::is_same_v<W, float>)
      return narrow;
    else
      return wide;
  }
};

struct FocalProblem {
  int64_t rows, classes;
  Dense logits, labels;
  int64_t weightCount;
  Dense weight;  // optional
  Setting gamma, alpha, oneMinusAlpha;
  bool reduced;
  Scalar normalizer;
  Dense loss;  // one element if reduced
  Dense grad;  // optional; may be the logits
  Scalar gradScale;
  Dense upstream;  // optional, shaped like the unreduced loss
  FaultSink faults;

  template <class W>
  WS_INLINE W divisor() const {
    const W value = normalizer.get<W>();
    return value == 0 ? W(1) : value;
  }
  template <class W>
  WS_INLINE W gradFactor() const {
    return gradScale.get<W>() / divisor<W>();
  }
  template <class W>
  WS_INLINE W upstreamAt(int64_t index) const {
    return upstream ? Floats::load<W>(upstream.data, upstream.dtype, index) : W(1);
  }
  template <class W>
  WS_INLINE W weightOf(int32_t label) const {
    return label >= 0 && label < weightCount ? Floats::load<W>(weight.data, weight.dtype, label) : W(1);
  }

  WS_INLINE int64_t rawLabel(int64_t row) const { return Integers::load<int64_t>(labels.data, labels.dtype, row); }
  // -1 for a row to ignore: one whose label is negative, or too large, which is also reported.
  WS_INLINE int32_t checked(int64_t label, int64_t row, FaultKind kind) const {
    if (uint64_t(label) < uint64_t(classes + (kind == FaultKind::SigmoidLabel))) return int32_t(label);
    if (label >= 0) faults.raise(kind, row, label, classes);
    return -1;
  }

  WS_INLINE void storeTotal(double total) const {
    WideFloats::store(loss.data, loss.dtype, 0, total / divisor<double>());
  }
};

template <class W>
struct SigmoidTerm {
  W loss, slope;
};

// One element before weighting. u is the logit, negated in the label's column, so that p = σ(u) is the probability of
// being wrong and softplus(u) the cross entropy:
//   loss = p^γ softplus(u)
//   dloss/du = γ p^γ (1 - p) softplus(u) + p^γ p
// log(1 + exp(-|u|)) gives both softplus(u) and log p. 1 - p cancels only where it is added to a p near 1.
template <bool Squared, class W>
WS_INLINE SigmoidTerm<W> sigmoidFocalTerm(W u, W gamma) {
  const W e = fast::exp(-fabs(u));
  const W tail = fast::log1pUnit(e);
  const W entropy = fmax(u, W(0)) + tail, logWrong = fmin(u, W(0)) - tail;
  const W wrong = fast::exp(logWrong);
  // The clamps keep 0 × ∞ out of the limits at infinite logits.
  const W focus =
      Squared ? wrong * wrong : fast::exp(gamma * (logWrong < -fast::kLargest<W> ? -fast::kLargest<W> : logWrong));
  const W pull = fast::saturate(entropy - wrong * entropy);  // under 0.4
  return {focus * entropy, focus * (wrong + (Squared ? W(2) : gamma) * pull)};
}

// What a row's elements need: the gradient is `other` × exp(x - max) off the label, and `label` on it.
template <class W>
struct SoftmaxRow {
  W loss, other, label;
};

namespace detail {

// With p the label's probability, q = 1 - p and n = -log p:
//   loss = α q^γ n
//   dloss/dx = α q^γ (1 + γ p n / q) (softmax - onehot)
template <class W>
WS_INLINE SoftmaxRow<W> softmaxFocalRow(W p, W q, W n, W toProbability, W gamma, W weight, W gradFactor) {
  const W focus = weight * (gamma == 2 ? q * q : gamma == 0 ? W(1) : fast::pow(q, gamma));
  const W ratio = p * fmin(n, fast::kLargest<W>) * fast::reciprocal(q), pull = q < W(1e-30) ? W(1) : ratio;
  const W slope = focus * (1 + gamma * pull) * gradFactor;
  return {focus * n, slope * toProbability, -slope * q};
}

}  // namespace detail

// `others` is Σ exp(x - max) without the label. Summing it apart is what lets a confident row keep its tiny q.
template <class W>
WS_INLINE SoftmaxRow<W> softmaxRowFromLogits(W labelLogit, W max, W others, W gamma, W weight, W gradFactor) {
  const W own = fast::exp(labelLogit - max), total = own + others, inverse = fast::reciprocal(total);
  const W ifAhead = fast::log1pUnit(others), otherwise = (max - labelLogit) + fast::log(total);
  const W n = (labelLogit == max) & (others < 1) ? ifAhead : otherwise;
  return detail::softmaxFocalRow(own * inverse, others * inverse, n, inverse, gamma, weight, gradFactor);
}

// Here `other` multiplies the given probability.
template <class W>
WS_INLINE SoftmaxRow<W> softmaxRowFromProbability(W p, W gamma, W weight, W gradFactor) {
  return detail::softmaxFocalRow<W>(p, p > 1 ? W(0) : 1 - p, W(0) - log(p), 1, gamma, weight, gradFactor);
}

}  // namespace warpstep
