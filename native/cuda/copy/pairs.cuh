// Which pairs of dtypes get kernels of their own. The rest go element by element.
#pragma once

#include "core/ops/copy.h"
#include "cuda/kernel/launch.cuh"

namespace warpstep::cuda {

template <class To, class From>
struct Cast {};

template <class... Casts>
struct CastList {};

// In any layout.
using CommonCasts = CastList<Cast<Half, float>, Cast<float, Half>, Cast<BFloat16, float>, Cast<float, BFloat16>,
                             Cast<Half, uint8_t>, Cast<BFloat16, uint8_t>, Cast<float, uint8_t>>;
// When contiguous.
using OtherCasts = CastList<Cast<E5M2, float>, Cast<E5M2, Half>, Cast<E5M2, BFloat16>, Cast<float, E5M2>,
                            Cast<Half, E5M2>, Cast<BFloat16, E5M2>, Cast<Half, BFloat16>, Cast<BFloat16, Half>,
                            Cast<float, double>, Cast<double, float>, Cast<int32_t, int64_t>, Cast<int64_t, int32_t>>;
template <class... From>
using CastsToFloats = CastList<Cast<float, From>..., Cast<Half, From>..., Cast<BFloat16, From>...>;
// When contiguous: masks, counts and quantized weights.
using InputCasts = CastsToFloats<Bool, int32_t, int64_t, E4M3>;

// Calls fn(destination, source) with typed pointers and returns true, if the copy is one of the casts.
template <class... To, class... From, class Fn>
bool dispatchCast(CastList<Cast<To, From>...>, const Copy& copy, Fn&& fn) {
  const auto& [to, from] = copy;
  return !copy.flips().any() && ((to.dtype == dtypeOf<To>() && from.dtype == dtypeOf<From>() &&
                                  (fn(to.as<To>(), from.as<const From>()), true)) ||
                                 ...);
}

// The same for a common cast, or a copy that changes no bits.
template <class Fn>
bool dispatchCommon(const Copy& copy, Fn&& fn) {
  if (!copy.movesBitsOnly()) return dispatchCast(CommonCasts{}, copy, fn);
  dispatchWidth(sizeOf(copy.source.dtype),
                [&](auto tag) { fn(copy.destination.as<WS_TYPE(tag)>(), copy.source.as<const WS_TYPE(tag)>()); });
  return true;
}

// Every value of a dtype fits one of four carriers exactly, so this rounds only once. Where a sign flips, one side is
// float32 or complex64.
WS_DEVICE void copyElement(Dense to, int64_t toIndex, Dense from, int64_t fromIndex, SignFlips flips) {
  if (from.dtype == DType::Complex64 || flips.any()) {
    const auto value = AnyType::load<Complex64>(from.data, from.dtype, fromIndex);
    flips.imaginary &= from.dtype == DType::Complex64;
    AnyType::store(to.data, to.dtype, toIndex, convertFlipped<Complex64>(value, flips));
  } else if (from.dtype == DType::Int64) {
    AnyType::store(to.data, to.dtype, toIndex, from.as<int64_t>()[fromIndex]);
  } else if (from.dtype == DType::UInt64) {
    AnyType::store(to.data, to.dtype, toIndex, from.as<uint64_t>()[fromIndex]);
  } else {
    AnyType::store(to.data, to.dtype, toIndex, AnyType::load<double>(from.data, from.dtype, fromIndex));
  }
}

}  // namespace warpstep::cuda
