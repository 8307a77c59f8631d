// A reducer folds the values of a float type T into a State, and combines States. One with two inputs folds their
// products.
#pragma once

#include "math/number.h"

namespace warpstep {

template <class T, int Inputs = 1>
struct Summing {
  using W = Wide<T>;
  using State = double;
  static constexpr int kInputs = Inputs, kLargestBatch = 16;

  // A value that changes nothing.
  WS_INLINE W neutral() const { return 0; }

  // values[i] is element first + i * spacing, and comes after all that the state has seen.
  template <int N>
  WS_INLINE void fold(State& total, const W (&values)[N], uint32_t /*first*/, uint32_t /*spacing*/) const {
    static_assert(N <= kLargestBatch);
    if constexpr (kIsNarrowFloat<T> && N > 1) {
      // Conversions to double cannot keep up with 16-bit loads, so a batch is added in float. Scaling it down is exact
      // for such values, and keeps the batch from overflowing.
      float batch = 0;
      for (int i = 0; i < N; ++i) batch += values[i] * (1.f / kLargestBatch);
      total += double(batch) * kLargestBatch;
    } else {
      for (int i = 0; i < N; ++i) total += values[i];
    }
  }

  WS_INLINE State operator()(State a, State b) const { return a + b; }
};

// The largest of sign * x so far, and where it was. The index stays unset while everything has been -infinity.
template <class W>
struct Largest {
  static constexpr uint32_t kUnset = UINT32_MAX;
  W value = -INFINITY;
  uint32_t index = kUnset;
};

// As in PyTorch, NaN beats every number and the first of equals wins.
template <class T>
struct Picking {
  using W = Wide<T>;
  using State = Largest<W>;
  static constexpr int kInputs = 1;
  // -1 picks the smallest.
  W sign;

  WS_INLINE W neutral() const { return sign * W(-INFINITY); }

  template <int N>
  WS_INLINE void fold(State& best, const W (&values)[N], uint32_t first, uint32_t spacing) const {
    for (int i = 0; i < N; ++i) {
      const W value = sign * values[i];
      if (!(value <= best.value) & (best.value == best.value)) best = {value, first + i * spacing};
    }
  }

  WS_INLINE State operator()(State a, State b) const {
    const bool aIsNan = a.value != a.value, bIsNan = b.value != b.value;
    if (a.value == b.value || (aIsNan && bIsNan)) return a.index < b.index ? a : b;
    return aIsNan || a.value > b.value ? a : b;
  }
};

// NaN wins, so an element that is NaN always equals its result.
template <class W>
WS_INLINE bool isTie(W element, W picked) {
  return (element == picked) | (element != element);
}

template <class W>
WS_INLINE W largerOrNan(W a, W b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<W, float>) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
#endif
  return (b > a) | (b != b) ? b : a;
}

// The largest of sign * x so far, and how many elements equal it. If that is -infinity, the count includes padding.
template <class W>
struct Tally {
  W value = -INFINITY, count = 0;
};

template <class T>
struct Maximizing {
  using W = Wide<T>;
  using State = Tally<W>;
  static constexpr int kInputs = 1;
  // -1 picks the smallest.
  W sign;
  bool countsTies;

  WS_INLINE W neutral() const { return sign * W(-INFINITY); }

  template <int N>
  WS_INLINE void fold(State& best, const W (&values)[N], uint32_t /*first*/, uint32_t /*spacing*/) const {
    W largest = best.value;
    for (int i = 0; i < N; ++i) largest = largerOrNan(largest, sign * values[i]);
    best = {largest, isTie(best.value, largest) ? best.count : 0};
    if (!countsTies) return;
    for (int i = 0; i < N; ++i) {
      if (isTie(sign * values[i], largest)) best.count += 1;
    }
  }

  WS_INLINE State operator()(State a, State b) const {
    const W largest = largerOrNan(a.value, b.value);
    return {largest, (isTie(a.value, largest) ? a.count : 0) + (isTie(b.value, largest) ? b.count : 0)};
  }
};

}  // namespace warpstep
