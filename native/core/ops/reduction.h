#pragma once

#include "core/dispatch.h"
#include "core/ops/op.h"
#include "math/reduction.h"

namespace warpstep {

WS_NAMED_ENUM(Reducer, Sum, Mean, Max, Min, Argmax, Argmin)

// Reduces x [outer, length, inner], whose strides are [outerStride, rowStride, 1], to a dense out [outer, inner].
struct Reduce {
  Reducer reducer;
  int64_t outer, length, inner, outerStride, rowStride;
  Dense x, out;
  // Sum and Mean add to `out`.
  bool accumulate;

  WS_INLINE bool givesIndices() const { return reducer == Reducer::Argmax || reducer == Reducer::Argmin; }
  WS_INLINE bool picksSmallest() const { return reducer == Reducer::Min || reducer == Reducer::Argmin; }

  WS_INLINE void store(int64_t index, double total) const {
    if (reducer == Reducer::Mean) total /= double(length);
    if (out.dtype == DType::Float64) {
      out.as<double>()[index] = accumulate ? total + out.as<double>()[index] : total;
    } else {
      if (accumulate) total += NarrowFloats::load<float>(out.data, out.dtype, index);
      NarrowFloats::store(out.data, out.dtype, index, float(total));
    }
  }

  template <class W>
  WS_INLINE void store(int64_t index, Largest<W> best) const {
    if (givesIndices())
      out.as<int32_t>()[index] = best.index == best.kUnset ? 0 : int32_t(best.index);
    else
      Floats::store(out.data, out.dtype, index, picksSmallest() ? -best.value : best.value);
  }

  // Calls fn(the Tag of x's type, the reducer of math/reduction.h).
  template <class Fn>
  void dispatchReducer(Fn&& fn) const {
    dispatch(Floats{}, x.dtype, [&](auto tag) {
      using T = WS_TYPE(tag);
      if (reducer == Reducer::Sum || reducer == Reducer::Mean)
        fn(tag, Summing<T>{});
      else
        fn(tag, Picking<T>{Wide<T>(picksSmallest() ? -1 : 1)});
    });
  }

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

}  // namespace warpstep
