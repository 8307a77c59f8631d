// Focal loss and its gradient, in forms that neither overflow nor cancel.
#pragma once

#include "math/fast.h"
#include "math/loss.h"

namespace warpstep {

struct FocalSettings {
  // `alpha` weighs the label's class, and `negativeAlpha` sigmoid's others.
  Setting gamma, alpha, negativeAlpha;
};

// One element before weighting. u is the logit, negated in the label's column, so that p = σ(u) is the probability of
// being wrong and softplus(u) the cross entropy:
//   loss = p^γ softplus(u)
//   dloss/du = γ p^γ (1 - p) softplus(u) + p^γ p
// log(1 + exp(-|u|)) gives both softplus(u) and log p. 1 - p cancels only where it is added to a p near 1.
template <bool Squared, class W>
WS_INLINE LossTerm<W> sigmoidFocalTerm(W u, W gamma) {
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

// One element against a target t in [0, 1], which is torchvision's loss. With p = σ(x), the chance of being wrong is
// m = t (1 - p) + (1 - t) p and the cross entropy is h = t softplus(-x) + (1 - t) softplus(x):
//   loss = (α t + (1 - α) (1 - t)) m^γ h
//   dm/dx = (1 - 2t) p (1 - p)
//   dh/dx = (1 - t) p - t (1 - p)
template <class W>
WS_INLINE LossTerm<W> softSigmoidFocalTerm(W x, W t, const FocalSettings& settings) {
  constexpr W kSmallestNormal = sizeof(W) == sizeof(float) ? W(FLT_MIN) : W(DBL_MIN);
  const W gamma = settings.gamma.as<W>(), e = fast::exp(-fabs(x)), larger = fast::reciprocal(1 + e),
          smaller = e * larger;
  const W p = x > 0 ? larger : smaller, notP = x > 0 ? smaller : larger, wrong = t * notP + (1 - t) * p;
  // The share of the target that the logit's sign is against. Where it is 0, an infinite logit must not give 0 × ∞.
  const W against = x > 0 ? 1 - t : t, entropy = (against == 0 ? W(0) : against * fabs(x)) + fast::log1pUnit(e);
  const W balance = settings.alpha.as<W>() * t + settings.negativeAlpha.as<W>() * (1 - t);
  const W focus = balance * (gamma == 2 ? wrong * wrong : gamma == 0 ? W(1) : fast::pow(wrong, gamma));
  const W pull = p * notP * fast::reciprocal(fmax(wrong, kSmallestNormal)) * fmin(entropy, fast::kLargest<W>);
  return {focus * entropy, focus * ((1 - t) * p - t * notP + gamma * (1 - 2 * t) * pull)};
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
