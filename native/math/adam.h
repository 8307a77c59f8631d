// Adam's four variants as one formula:
//   g = grad × gradFactor + l2 × p
//   m = β1 m + (1 - β1) g        v = β2 v + (1 - β2) g²
//   p = p - decayRate × p - stepSize × m / (√(v + epsInside) × rootScale + epsOutside)
#pragma once

#include "math/fast.h"
#include "math/table.h"

namespace warpstep {

WS_NAMED_ENUM(AdamVariant, AdamW, Adam, Apex, ApexEpsInsideSqrt)
WS_NAMED_ENUM(AdamAction, Step, ReversibleStep, Undo)

struct AdamSettings {
  double lr, beta1, beta2, eps, weightDecay;
};

struct AdamRule {
  AdamVariant variant;
  bool biasCorrection;
};

// A product that is rounded even where an addition follows, which a compiler would otherwise fuse with it.
template <class W>
WS_INLINE W roundedProduct(W a, W b) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<W, float>)
    return __fmul_rn(a, b);
  else
    return __dmul_rn(a, b);
#else
  const volatile W product = a * b;
  return product;
#endif
}

template <class W>
struct AdamCoefficients {
  W gradFactor, l2, beta1, oneMinusBeta1, beta2, oneMinusBeta2, decayRate, stepSize, epsInside, rootScale, epsOutside;

  WS_INLINE W move(W m, W v) const { return stepSize * (m / (sqrt(v + epsInside) * rootScale + epsOutside)); }

  // An undo must take out the very bits that the step put in: a residue in m over a v of 0 is divided by eps alone.
  WS_INLINE W shareOfM(W g) const { return roundedProduct(oneMinusBeta1, g); }
  WS_INLINE W shareOfV(W g) const { return roundedProduct(oneMinusBeta2 * g, g); }
  // An infinite value, such as a bias that masks a class, stays as it is.
  WS_INLINE static W decayOf(W p, W rate) { return rate * finiteOr(p); }

  // g has been multiplied by gradFactor.
  WS_INLINE void step(W g, W& p, W& m, W& v) const {
    g += l2 == 0 ? W(0) : l2 * p;
    m = beta1 * m + shareOfM(g);
    v = beta2 * v + shareOfV(g);
    p -= decayOf(p, decayRate) + move(m, v);
  }

  WS_INLINE void undo(W g, W& p, W& m, W& v) const {
    const W decayed = p + move(m, v);
    p = decayed + decayOf(decayed, decayRate / (1 - decayRate));
    m = (m - shareOfM(g)) / beta1;
    v = fmax((v - shareOfV(g)) / beta2, W(0));
  }
};

// One parameter group's step, worked out once on the device.
struct alignas(16) AdamPlan {
  AdamCoefficients<float> narrow;
  bool skip;
  // Someone else may have written 16-bit values since the last step. If not, their masters stand and they are not read.
  bool valuesWritten;
  // The last step published 16-bit values rounded to e5m2, so finding such a value is no sign of a user's write.
  bool expectE5M2;
  // Some group is frozen, so it pays to look at `skip` before loading anything.
  bool anyFrozen;
  AdamCoefficients<double> wide;

  template <class W>
  WS_INLINE const AdamCoefficients<W>& coefficients() const {
    if constexpr (std::is_same_v<W, float>)
      return narrow;
    else
      return wide;
  }
};

// 1 - β^step, without the cancellation of taking the power first.
WS_INLINE double biasCorrection(double beta, double step) { return -expm1(step * log(beta)); }

struct AdamDecision {
  double step, gradFactor;
  bool skip, valuesWritten, expectE5M2, anyFrozen;
};

WS_INLINE AdamPlan planAdam(AdamRule rule, AdamSettings settings, AdamDecision decision) {
  const double step = decision.step;
  const double c1 = rule.biasCorrection ? biasCorrection(settings.beta1, step) : 1;
  const double rootC2 = rule.biasCorrection ? sqrt(biasCorrection(settings.beta2, step)) : 1;
  const bool apex = rule.variant == AdamVariant::Apex || rule.variant == AdamVariant::ApexEpsInsideSqrt;
  const bool coupled = rule.variant == AdamVariant::Adam, inside = rule.variant == AdamVariant::ApexEpsInsideSqrt;
  const double stepSize = settings.lr * (apex ? rootC2 : 1) / c1;
  const auto coefficients = [&](auto zero) {
    using W = decltype(zero);
    return AdamCoefficients<W>{W(decision.gradFactor),
                               W(coupled ? settings.weightDecay : 0),
                               W(settings.beta1),
                               W(1 - settings.beta1),
                               W(settings.beta2),
                               W(1 - settings.beta2),
                               W(coupled ? 0 : settings.weightDecay * (apex ? stepSize : settings.lr)),
                               W(stepSize),
                               W(inside ? settings.eps : 0),
                               W(apex ? 1 : 1 / rootC2),
                               W(inside ? 0 : settings.eps)};
  };
  return {coefficients(0.f),   decision.skip,      decision.valuesWritten,
          decision.expectE5M2, decision.anyFrozen, coefficients(0.0)};
}

using AdamCopies = TypeList<Half, BFloat16, E5M2, float, double>;

// m and v share `stateType`. Only a 16-bit value has a master, which is float32.
struct alignas(16) AdamEntry {
  void *value, *grad, *m, *v, *master, *copy;
  int64_t size;
  int32_t firstChunk, group;
  // Where the user listed the parameter in its group, for messages.
  int32_t position;
  DType valueType, gradType, stateType, copyType;
  // Something in it is float64, so it is computed in double.
  bool wide;
  // Every array starts at a multiple of 16 bytes, or of 4 elements if that is less.
  bool aligned;
};

// The parameter to step from: the master, unless `value` is not what was last published from it.
WS_INLINE float reconcile(float master, float value, DType valueType, bool expectE5M2) {
  const float rounded =
      valueType == DType::Float16 ? convert<float>(convert<Half>(master)) : convert<float>(convert<BFloat16>(master));
  return value == rounded || (expectE5M2 && value == convert<float>(convert<E5M2>(master))) ? master : value;
}

// Whether a scaled gradient can go into v.
template <class W>
WS_INLINE bool squareIsFinite(W g, DType stateType) {
  return g * g <= (stateType == DType::Float64 ? fast::kLargest<W> : W(FLT_MAX));
}

// Returns false for an element that was left alone because its gradient is not finite.
template <class W>
WS_INLINE bool applyAdam(AdamAction action, const AdamCoefficients<W>& by, DType stateType, W grad, W& p, W& m, W& v) {
  const W g = grad * by.gradFactor;
  if (action != AdamAction::Step && !squareIsFinite(g, stateType)) return false;
  if (action == AdamAction::Undo)
    by.undo(g, p, m, v);
  else
    by.step(g, p, m, v);
  return true;
}

// The same on element `i` of an entry of any dtypes.
template <class W>
WS_INLINE bool applyAdamAt(AdamAction action, const AdamPlan& plan, const AdamEntry& entry, int64_t i) {
  W p = Floats::load<W>(entry.value, entry.valueType, i);
  if (entry.master) {
    const float master = static_cast<float*>(entry.master)[i];
    p = plan.valuesWritten ? reconcile(master, float(p), entry.valueType, plan.expectE5M2) : master;
  }
  W m = WideFloats::load<W>(entry.m, entry.stateType, i), v = WideFloats::load<W>(entry.v, entry.stateType, i);
  const W grad = Floats::load<W>(entry.grad, entry.gradType, i);
  const bool applied = applyAdam(action, plan.coefficients<W>(), entry.stateType, grad, p, m, v);
  // What is published must be the rounding of what is kept, or the next step would take it for a user's write.
  if (entry.valueType != DType::Float64) p = float(p);
  if (entry.master) static_cast<float*>(entry.master)[i] = float(p);
  Floats::store(entry.value, entry.valueType, i, p);
  WideFloats::store(entry.m, entry.stateType, i, m);
  WideFloats::store(entry.v, entry.stateType, i, v);
  if (entry.copy) AdamCopies::store(entry.copy, entry.copyType, i, p);
  return applied;
}

// Σ g² of a chunk's elements `first`, `first + step` and so on; infinite if any of them cannot be stepped with.
WS_INLINE double sumOfSquares(const Chunk<AdamEntry>& chunk, double unscale, int first, int step) {
  double sum = 0;
  for (int i = first; i < chunk.length; i += step) {
    const double g = Floats::load<double>(chunk.entry.grad, chunk.entry.gradType, chunk.begin + i) * unscale;
    sum += squareIsFinite(g, chunk.entry.stateType) || g != g ? g * g : INFINITY;
  }
  return sum;
}

}  // namespace warpstep
