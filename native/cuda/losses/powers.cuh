// The exponentials of a softmax, in as few instructions as keep their accuracy.
#pragma once

#include "cuda/kernel/pack.cuh"
#include "math/fast.h"

namespace warpstep::cuda {

// exp(x - shift) is powers(x) × powers.correction(), for logits x of type T.
//
// For 16-bit logits the exponent is one multiply-add, x log2(e) - shift log2(e). Rounding the second product changes
// every power by one factor, which the correction undoes. Under a huge shift that factor could overflow, but there
// different logits are at least 256 apart, so that base 2 gives the same 0, 1 or ∞ as base e, and is exact.
template <class T>
struct Powers {
  using W = Wide<T>;
  W shift, scale, offset;

  Powers() = default;
  WS_DEVICE explicit Powers(W shift)
      : shift(shift), scale(fabs(shift) < W(0x1p16) ? W(1.44269504f) : W(1)), offset(-shift * scale) {}

  WS_DEVICE W operator()(W x) const {
    if constexpr (sizeof(T) == 2)
      return exp2(fmaf(x, scale, offset));
    else
      return fast::exp(x - shift);
  }
  WS_DEVICE W correction() const {
    if constexpr (sizeof(T) == 2)
      return exp2(-fmaf(shift, scale, offset));
    else
      return 1;
  }

  template <int N>
  WS_DEVICE void addTo(W& sum, const Pack<T, N>& logits) const {
#pragma unroll
    for (int j = 0; j < N; ++j) sum += (*this)(convert<W>(logits[j]));
  }

 private:
  WS_DEVICE static float exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
};

// The label's logit serves as the shift, which saves the pass that finds the maximum, unless the other classes' powers
// then add up to more than this. It leaves room to scale a gradient by their reciprocal.
constexpr float kLargestSumOfPowers = 0x1p40f;

// Adds target × (shift - x) for each logit.
template <class T, int N, class W>
WS_DEVICE void addGaps(W& sum, W target, W shift, const Pack<T, N>& logits) {
#pragma unroll
  for (int j = 0; j < N; ++j) sum += target * (shift - convert<W>(logits[j]));
}

// A gradient of 32 bits or more would show the roundings that a shift below the maximum adds.
template <class T>
constexpr bool kGradientNeedsMax = sizeof(T) > 2;

// A shift is finite, so that masked classes never meet ∞ - ∞.
template <class W>
WS_DEVICE W shiftFrom(W logit) {
  return fmax(logit, -fast::kLargest<W>);
}

// The largest element of packs of N, NaNs aside. 16-bit elements are compared in pairs where the GPU can.
template <class T, int N = kPackLength<T>, class = void>
struct RunningMax {
  Wide<T> largest = -INFINITY;

  WS_DEVICE void add(const Pack<T, N>& pack) {
#pragma unroll
    for (int j = 0; j < N; ++j) largest = fmax(largest, convert<Wide<T>>(pack[j]));
  }
  WS_DEVICE Wide<T> value() const { return largest; }
};

#if __CUDA_ARCH__ >= 800
template <class T, int N>
struct RunningMax<T, N, std::enable_if_t<sizeof(T) == 2 && (N > 1)>> {
  static constexpr bool kHalf = std::is_same_v<T, Half>;
  Pack<T, 2> pair{{kHalf ? 0xfc00fc00 : 0xff80ff80}};  // -∞

  WS_DEVICE void add(const Pack<T, N>& pack) {
#pragma unroll
    for (const uint32_t word : pack.words) {
      if constexpr (kHalf)
        asm("max.f16x2 %0, %0, %1;" : "+r"(pair.words[0]) : "r"(word));
      else
        asm("max.bf16x2 %0, %0, %1;" : "+r"(pair.words[0]) : "r"(word));
    }
  }
  WS_DEVICE float value() const { return fmaxf(convert<float>(pair[0]), convert<float>(pair[1])); }
};
#endif

template <class T, int N>
WS_DEVICE Wide<T> largestIn(const Pack<T, N>& pack) {
  RunningMax<T, N> largest;
  largest.add(pack);
  return largest.value();
}

}  // namespace warpstep::cuda
