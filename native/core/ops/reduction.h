#pragma once

#include "core/dispatch.h"
#include "core/ops/op.h"
#include "math/reduction.h"

namespace warpstep {

WS_NAMED_ENUM(Reducer, Sum, Mean, Max, Min, Argmax, Argmin)

// An array [outer, length, inner], whose strides are [outerStride, rowStride, 1].
struct Slabs : Dense {
  int64_t outerStride = 0, rowStride = 0;
};

// Reduces the middle dim of x to a dense out [outer / repeats, inner].
struct Reduce {
  Reducer reducer = Reducer::Sum;
  int64_t outer = 1, length = 0, inner = 1;
  // Slabs that are outer / repeats apart go into the same results.
  int64_t repeats = 1;
  // x, and for a Sum an optional factor of its dtype.
  Slabs inputs[2];
  Dense out;
  // For a Max or Min, it optionally gets how many elements equal each result, as uint8 or in the wide dtype.
  Dense ties;
  // Sum and Mean add to `out`.
  bool accumulate = false;
  // For a Mean, 1 over the number of elements.
  double scale = 1;

  WS_INLINE int64_t results() const { return outer / repeats * inner; }
  // Whether each result's elements are consecutive in memory.
  bool reducesRuns() const {
    return inner == 1 && inputs[0].rowStride == 1 && (!inputs[1] || inputs[1].rowStride == 1);
  }
  WS_INLINE bool givesIndices() const { return reducer == Reducer::Argmax || reducer == Reducer::Argmin; }
  WS_INLINE bool picksSmallest() const { return reducer == Reducer::Min || reducer == Reducer::Argmin; }

  WS_INLINE void store(int64_t index, double total) const {
    if (out.dtype == DType::Float64) {
      if (reducer == Reducer::Mean) total /= double(repeats * length);
      out.as<double>()[index] = accumulate ? total + out.as<double>()[index] : total;
    } else {
      // A division would cost more than a short row's sum, and rounding to float hides the difference.
      total *= scale;
      if (accumulate) total += NarrowFloats::load<float>(out.data, out.dtype, index);
      NarrowFloats::store(out.data, out.dtype, index, float(total));
    }
  }

  template <class W>
  WS_INLINE void store(int64_t index, Largest<W> best) const {
    out.as<int32_t>()[index] = best.index == best.kUnset ? 0 : int32_t(best.index);
  }

  template <class W>
  WS_INLINE void store(int64_t index, Tally<W> best) const {
    Floats::store(out.data, out.dtype, index, picksSmallest() ? -best.value : best.value);
    if (!ties) return;
    const W count = best.value == W(-INFINITY) ? W(length) : best.count;
    if (ties.dtype == DType::UInt8)
      ties.as<uint8_t>()[index] = uint8_t(int(count));
    else
      ties.as<W>()[index] = count;
  }

  // Calls fn(the Tag of x's type, the reducer of math/reduction.h).
  template <class Fn>
  void dispatchReducer(Fn&& fn) const {
    dispatch(Floats{}, inputs[0].dtype, [&](auto tag) {
      using T = WS_TYPE(tag);
      const Wide<T> sign = picksSmallest() ? -1 : 1;
      if (inputs[1])
        fn(tag, Summing<T, 2>{});
      else if (reducer == Reducer::Sum || reducer == Reducer::Mean)
        fn(tag, Summing<T>{});
      else if (givesIndices())
        fn(tag, Picking<T>{sign});
      else
        fn(tag, Maximizing<T>{sign, bool(ties)});
    });
  }

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

// The gradient of a Max or Min of x [outer, length, inner]: an element that equals its result in `picked` gets that
// result's `grad`, divided by its `ties` if given, and any other gets 0. The arrays are dense, but for x's `gap`.
struct ExtremeBackward {
  static constexpr int kShortestPaddedRow = 8;
  using Recounted = TypeList<Half, BFloat16>;

  int64_t outer, length, inner;
  // Elements between the rows of x. Unless it is 0, inner is 1 and the length at least kShortestPaddedRow.
  int64_t gap;
  // It counts the ties itself, in place of reading them. Then inner is 1, and the dtype one of the Recounted.
  bool countsTies;
  Dense x, picked, grad, ties, out;

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

}  // namespace warpstep
