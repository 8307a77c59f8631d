// Focal loss and its gradient, in forms that neither overflow nor cancel.
#pragma once

#include "math/fast.h"
#include "math/loss.h"

namespace warpstep {

struct FocalSettings {
  // `alpha` weighs the label's class, and `negativeAlpha` sigmoid's others.
  Setting gamma, alpha, negativeAlpha;
  // γ / ln 2. In place of 0 it is tiny, which rounds to the same results and keeps 0 × ∞ out of the limits.
  Setting binaryGamma = fmax(gamma.wide, 0x1p-80) * M_LOG2E;
};

namespace detail {

// A GPU takes two cycles to read three registers, so a product that is also wanted alone is best added as it is.
template <class W>
WS_INLINE W unfusedProduct(W a, W b) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<W, float>) return __fmul_rn(a, b);
#endif
  return a * b;
}

WS_INLINE double exp2(double x) { return ::exp2(x); }
WS_INLINE float exp2(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return exp2f(x);
#endif
}

// What the sigmoid losses need of a logit x. Each exponential and reciprocal takes a GPU as long as eight
// multiply-adds, so there is one of each.
template <class W>
struct Logistic {
  // exp(-|x|), and σ(|x|).
  W e, larger;

  WS_INLINE explicit Logistic(W x) : e(fast::exp(-fabs(x))), larger(fast::reciprocal(1 + e)) {}

  // log(1 + e). In float, log(1 + e) / e is a minimax fit in powers of both e and 1 / (1 + e), which needs fewer terms
  // than one in e alone. Its relative error is under 4.4e-7.
  WS_INLINE W tail() const {
    if constexpr (std::is_same_v<W, float>) {
      float sum = 0.0386929188f * larger - 0.149694164f;
      sum = sum * larger + 0.43854403f;
      sum = sum * larger + 0.00650176787f;
      sum = sum * e - 0.500039793f;
      return unfusedProduct(sum * e + 1.00000038f, e);
    } else {
      return fast::log1pUnit(e);
    }
  }
};

}  // namespace detail

// One element before weighting. u is the logit, negated in the label's column, so that p = σ(u) is the probability of
// being wrong and softplus(u) the cross entropy:
//   loss = p^γ softplus(u)
//   dloss/du = γ p^γ (1 - p) softplus(u) + p^γ p
// 1 - p cancels only where it is added to a p near 1. Squared says that γ is 2. `aboveZero` is u > 0, which a kernel
// may find for two elements at once.
template <bool Squared, class W>
WS_INLINE LossTerm<W> sigmoidFocalTerm(W u, bool aboveZero, const FocalSettings& settings) {
  W entropy, wrong, focus;
  if constexpr (Squared) {
    const detail::Logistic<W> logistic(u);
    entropy = logistic.tail(), wrong = logistic.larger;
    if (aboveZero)
      entropy += u;
    else
      wrong *= logistic.e;
    focus = wrong * wrong;
  } else {
    // log(1 + exp(-|u|)) gives both softplus(u) and log p.
    entropy = fast::log1pUnit(fast::exp(-fabs(u)));
    const W power = settings.binaryGamma.as<W>();
    W logWrong = -entropy, logFocus = detail::unfusedProduct(power, logWrong);
    if (aboveZero)
      entropy += u;
    else
      logWrong += u, logFocus += power * u;
    wrong = fast::exp(logWrong), focus = detail::exp2(logFocus);
  }
  // It is under 0.4. The clamp is for u = ∞.
  const W pull = fast::saturate(entropy - wrong * entropy);
  return {focus * entropy, focus * (wrong + (Squared ? W(2) : settings.gamma.as<W>()) * pull)};
}

// One element against a target t in [0, 1], which is torchvision's loss. With p = σ(x), the chance of being wrong is
// m = t (1 - p) + (1 - t) p and the cross entropy is h = t softplus(-x) + (1 - t) softplus(x):
//   loss = (α t + (1 - α) (1 - t)) m^γ h
//   dm/dx = (1 - 2t) p (1 - p)
//   dh/dx = (1 - t) p - t (1 - p)
template <bool Squared, class W>
WS_INLINE LossTerm<W> softSigmoidFocalTerm(W x, W t, const FocalSettings& settings) {
  const detail::Logistic<W> logistic(x);
  const W gamma = settings.gamma.as<W>(), larger = logistic.larger, smaller = logistic.e * larger;
  // The shares of the target that the logit's sign is against, and with.
  const W against = x > 0 ? 1 - t : t, with = x > 0 ? t : 1 - t;
  const W wrong = against * larger + with * smaller;
  // Where nothing is against it, an infinite logit must not give 0 × ∞.
  const W entropy = against == 0 ? logistic.tail() : against * fabs(x) + logistic.tail();
  const W balance = settings.alpha.as<W>() * t + settings.negativeAlpha.as<W>() * (1 - t);
  // dh/d|x| and dm/d|x|.
  const W entropySlope = against * larger - with * smaller, wrongSlope = (against - with) * larger * smaller;
  const W finiteEntropy = fmin(entropy, fast::kLargest<W>);
  W focus, slope;
  if constexpr (Squared) {
    focus = balance * wrong * wrong;
    slope = balance * wrong * (wrong * entropySlope + 2 * (wrongSlope * finiteEntropy));
  } else {
    constexpr W kSmallestNormal = sizeof(W) == sizeof(float) ? W(FLT_MIN) : W(DBL_MIN);
    focus = balance * (gamma == 2 ? wrong * wrong : gamma == 0 ? W(1) : fast::pow(wrong, gamma));
    slope =
        focus * (entropySlope + gamma * (wrongSlope * fast::reciprocal(fmax(wrong, kSmallestNormal)) * finiteEntropy));
  }
  return {focus * entropy, x > 0 ? slope : -slope};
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
