// The element types, and `convert` between any two of them. Every conversion rounds once, to nearest even.
#pragma once

#include <type_traits>

#include "math/portable.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace warpstep {

struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};
struct E5M2 {
  uint8_t bits;
};
// The format that files call F8_E4M3: no infinities, and NaN only where all seven bits are set.
struct E4M3 {
  uint8_t bits;
};
// Not `bool`: a byte of a tensor may hold any value.
struct Bool {
  uint8_t bits;
};
struct alignas(8) Complex64 {
  float re, im;
};

template <class T>
constexpr bool kIsNarrowFloat =
    std::is_same_v<T, Half> || std::is_same_v<T, BFloat16> || std::is_same_v<T, E5M2> || std::is_same_v<T, E4M3>;

// The type that arithmetic on a float type T runs in.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

namespace detail {

WS_INLINE float widen(Half x) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(x.bits));
#else
  const uint32_t magnitude = uint32_t(x.bits & 0x7fff) << 13;
  const uint32_t finite = bitCast<uint32_t>(bitCast<float>(magnitude) * 0x1p112f);
  return bitCast<float>((magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : finite) | uint32_t(x.bits & 0x8000) << 16);
#endif
}
WS_INLINE float widen(BFloat16 x) { return bitCast<float>(uint32_t(x.bits) << 16); }
WS_INLINE float widen(E5M2 x) { return widen(Half{uint16_t(x.bits << 8)}); }
// Its bits, placed in a float16, are its value over 2^8, subnormals included.
WS_INLINE float widen(E4M3 x) {
  const int magnitude = x.bits & 0x7f;
  return widen(Half{uint16_t((x.bits & 0x80) << 8 | (magnitude == 0x7f ? 0x7e00 : magnitude << 7))}) * 0x1p8f;
}

// Rounds |x| onto the grid of a format with float16's exponents: adding a power of two whose last place is the grid's
// spacing makes the adder do it.
template <int MantissaBits>
WS_INLINE float roundMagnitude(float x) {
  const uint32_t exponent = bitCast<uint32_t>(x) & 0x7f800000;
  const uint32_t atLeast = exponent < 0x38800000 ? 0x38800000 : exponent;  // 2^-14
  const uint32_t clamped = atLeast > 0x47800000 ? 0x47800000 : atLeast;    // 2^16
  const float shifter = bitCast<float>(clamped + ((23 - MantissaBits) << 23));
  return (fabsf(x) + shifter) - shifter;
}

WS_INLINE Half toHalf(float x) {
#ifdef __CUDA_ARCH__
  return {__half_as_ushort(__float2half_rn(x))};
#else
  const float rounded = roundMagnitude<10>(x);
  const uint32_t finite = bitCast<uint32_t>(rounded * 0x1p-112f) >> 13;
  const uint32_t magnitude = x != x ? 0x7e00 : rounded > 65504.f ? 0x7c00 : finite;
  return {uint16_t(magnitude | (bitCast<uint32_t>(x) >> 16 & 0x8000))};
#endif
}

WS_INLINE BFloat16 toBFloat16(float x) {
#ifdef __CUDA_ARCH__
  return {bitCast<uint16_t>(__float2bfloat16_rn(x))};
#else
  const uint32_t bits = bitCast<uint32_t>(x);
  return {uint16_t(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
#endif
}

// The rounded value is exact in float16, so this rounds once. CUDA's own non-saturating conversion is emulated, slowly.
WS_INLINE E5M2 toE5M2(float x) { return {uint8_t(toHalf(copysignf(roundMagnitude<2>(x), x)).bits >> 8)}; }

// What rounds past the largest value, 448, becomes NaN.
WS_INLINE E4M3 toE4M3(float x) {
  const float scaled = roundMagnitude<3>(x * 0x1p-8f);
  const int magnitude = scaled <= 448 * 0x1p-8f ? toHalf(scaled).bits >> 7 : 0x7f;
  return {uint8_t(magnitude | (bitCast<uint32_t>(x) >> 24 & 0x80))};
}

// Rounding to odd keeps enough of a wide value that a second rounding to a narrow float gives what a direct one would.
WS_INLINE float roundToOdd(double x) {
  const float nearest = float(x);
  if (double(nearest) == x || x != x) return nearest;
  return bitCast<float>((bitCast<uint32_t>(nearest) - (fabs(double(nearest)) > fabs(x))) | 1);
}
WS_INLINE float roundToOdd(int64_t x) {
  if (x >= -(1 << 24) && x <= 1 << 24) return float(int32_t(x));
  const bool exactInDouble = x > -(int64_t(1) << 53) && x < int64_t(1) << 53;
  return roundToOdd(double(exactInDouble || !(x & 0x7ff) ? x : (x & ~int64_t(0x7ff)) | 0x800));
}
WS_INLINE float roundToOdd(uint64_t x) {
  return x <= uint64_t(INT64_MAX) ? roundToOdd(int64_t(x)) : 2 * roundToOdd(int64_t(x >> 1 | (x & 1)));
}

template <class Float>
WS_INLINE int64_t saturate(Float x) {
  return x != x ? 0 : x >= Float(0x1p63) ? INT64_MAX : x <= Float(-0x1p63) ? INT64_MIN : int64_t(x);
}

}  // namespace detail

template <class To, class From>
WS_INLINE To convert(From x) {
  if constexpr (std::is_same_v<To, From>) {
    return x;
  } else if constexpr (std::is_same_v<From, Complex64>) {
    if constexpr (std::is_same_v<To, Bool>)
      return Bool{x.re != 0 || x.im != 0};
    else
      return convert<To>(x.re);
  } else if constexpr (std::is_same_v<From, Bool>) {
    return convert<To>(uint8_t(x.bits != 0));
  } else if constexpr (kIsNarrowFloat<From>) {
    return convert<To>(detail::widen(x));
  } else if constexpr (std::is_same_v<To, Complex64>) {
    return Complex64{float(x), 0.f};
  } else if constexpr (std::is_same_v<To, Bool>) {
    return Bool{x != 0};
  } else if constexpr (kIsNarrowFloat<To>) {
    if constexpr (std::is_same_v<From, double> || std::is_same_v<From, uint64_t>)
      return convert<To>(detail::roundToOdd(x));
    else if constexpr (std::is_integral_v<From> && sizeof(From) > 2)
      return convert<To>(detail::roundToOdd(int64_t(x)));
    else if constexpr (std::is_same_v<To, Half>)
      return detail::toHalf(float(x));
    else if constexpr (std::is_same_v<To, BFloat16>)
      return detail::toBFloat16(float(x));
    else if constexpr (std::is_same_v<To, E4M3>)
      return detail::toE4M3(float(x));
    else
      return detail::toE5M2(float(x));
  } else if constexpr (std::is_same_v<To, uint64_t> && std::is_floating_point_v<From>) {
    return x >= From(0x1p64) ? UINT64_MAX : x >= From(0x1p63) ? uint64_t(x) : uint64_t(detail::saturate(x));
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    return To(detail::saturate(x));
  } else {
    return To(x);
  }
}

}  // namespace warpstep
