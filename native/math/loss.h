// What all losses share: how they are reduced, and how their gradient is scaled.
#pragma once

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

// Losses are summed times this power of two, so that a finite mean is not lost to a sum that overflows. It exceeds the
// number of terms that meet in W: one block's in float, and a whole tensor's in double.
template <class W>
constexpr W kSumScale = sizeof(W) == sizeof(float) ? W(0x1p-28) : W(0x1p-53);

// One element's loss, and its derivative.
template <class W>
struct LossTerm {
  W loss, slope;
};

// Calls fn(T{}) for the T of `dtype`, which must be in the list. Unlike `dispatch`, it works inside a kernel.
template <class... Types, class Fn>
WS_INLINE void withElementType(TypeList<Types...>, DType dtype, Fn fn) {
  (void)((dtype == dtypeOf<Types>() && (fn(Types{}), true)) || ...);
}

// Several elements of an array whose dtype is known only at run time. With one test of the dtype for all of them,
// their loads are in flight together.
template <class List, class W, int N>
WS_INLINE void gather(List types, Dense array, const int64_t (&at)[N], W (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = 0;
  withElementType(types, array.dtype, [&](auto zero) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = convert<W>(array.as<decltype(zero)>()[at[i]]);
  });
}

struct LossOutputs {
  bool reduced;
  Scalar normalizer;
  // Optional: a divisor for each sample of the batch. An item is a row of logits, or for a PairLoss an element.
  Dense sampleNormalizers;
  double samplesPerItem;
  Dense loss;  // one element if reduced
  Dense grad;  // optional; may be the prediction
  Scalar gradScale;
  Dense upstream;  // optional, laid out like the unreduced loss

  template <class W>
  WS_INLINE W divisor() const {
    const W value = normalizer.get<W>();
    return value == 0 ? W(1) : value;
  }
  template <class W>
  WS_INLINE W gradFactor() const {
    return gradScale.get<W>() / divisor<W>();
  }
  WS_INLINE int64_t sampleOf(int64_t item) const { return int64_t((double(item) + 0.5) * samplesPerItem); }
  // The reciprocal of the normalizer of the item's sample.
  template <class W>
  WS_INLINE W sampleFactor(int64_t item) const {
    if (!sampleNormalizers) return 1;
    const W value = Numbers::load<W>(sampleNormalizers.data, sampleNormalizers.dtype, sampleOf(item));
    return value == 0 ? W(1) : 1 / value;
  }
  template <class W>
  WS_INLINE W upstreamAt(int64_t index) const {
    return upstream ? Floats::load<W>(upstream.data, upstream.dtype, index) : W(1);
  }

  // Takes the sum of the losses times kSumScale.
  WS_INLINE void storeTotal(double scaled) const {
    const double unscale = loss.dtype == DType::Float64 ? 1 / kSumScale<double> : 1 / kSumScale<float>;
    WideFloats::store(loss.data, loss.dtype, 0, scaled / divisor<double>() * unscale);
  }
};

}  // namespace warpstep
