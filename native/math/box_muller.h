// The Box-Muller transform, which turns two uniform fractions into two normal values. A GPU spends longer on it than on
// storing the values, so it has functions of its own here, without the library's branches for arguments that cannot
// occur.
#pragma once

#include "math/fast.h"
#include "math/polynomial.h"

namespace warpstep {
namespace detail {

#ifdef __CUDA_ARCH__
// -2 log x, for x in [2^-53, 1].
WS_INLINE double minusTwiceLog(double x) {
  // x = mantissa × 2^exponent, with the mantissa in [√½, √2).
  const int high = __double2hiint(x), exponent = (high - 0x3fe6a09e) >> 20;
  const double mantissa = __hiloint2double(high - exponent * (1 << 20), __double2loint(x));
  // log(mantissa) = 2 atanh(s), where s = (mantissa - 1) / (mantissa + 1).
  double inverse;
  asm("rcp.approx.ftz.f64 %0, %1;" : "=d"(inverse) : "d"(mantissa + 1));
  const double error = fma(-inverse, mantissa + 1, 1.), rough = (mantissa - 1) * inverse;
  const double s = fma(rough, fma(error, error, error), rough);
  const double ratio =
      polynomial(s * s, {-0.29233152843288773, -0.30663422693345993, -0.3636577886751503, -0.4444442226112145,
                         -0.5714285725200285, -0.799999999997989, -1.333333333333334, -4.});
  return fma(s, ratio, exponent * (-2 * M_LN2));
}
WS_INLINE float minusTwiceLog(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x * float(-2 * M_LN2);
}

WS_INLINE double squareRoot(double x) {
  // The offset keeps the inverse finite at 0, and is too small to change any other argument.
  double inverse;
  asm("rsqrt.approx.ftz.f64 %0, %1;" : "=d"(inverse) : "d"(x + 0x1p-200));
  const double rough = x * inverse, error = fma(-rough, inverse, 1.);
  return fma(rough * error, fma(error, 0.375, 0.5), rough);
}
WS_INLINE float squareRoot(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Of an angle in units of 2^-64 turns, of which the leading 53 bits count. cos(2πt) = sin(π/2 (1 - 4|t|)) for |t| ≤
// 1/2.
WS_INLINE double cosineOf(uint64_t turn) {
  const double v = fma(fabs(double(int64_t(turn & ~uint64_t(0x7ff)))), -0x1p-62, 1.);
  return v * polynomial(v * v, {5.87297574479995e-12, -6.684416831856085e-10, 5.6921364280986254e-08,
                                -3.5988430204672576e-06, 0.0001604411847130916, -0.004681754135304255,
                                0.07969262624616565, -0.6459640975062462, 1.5707963267948966});
}
WS_INLINE double sineOf(uint64_t turn) { return cosineOf(turn - (uint64_t(1) << 62)); }
WS_INLINE float cosineOf(float radians) { return __cosf(radians); }
WS_INLINE float sineOf(float radians) { return __sinf(radians); }
#else
WS_INLINE double minusTwiceLog(double x) { return -2 * log(x); }
WS_INLINE float minusTwiceLog(float x) { return -2 * logf(x); }
WS_INLINE double squareRoot(double x) { return sqrt(x); }
WS_INLINE float squareRoot(float x) { return sqrtf(x); }
WS_INLINE double radiansOf(uint64_t turn) { return 2 * M_PI * (double(turn >> 11) * 0x1p-53); }
WS_INLINE double cosineOf(uint64_t turn) { return cos(radiansOf(turn)); }
WS_INLINE double sineOf(uint64_t turn) { return sin(radiansOf(turn)); }
WS_INLINE float cosineOf(float radians) { return cosf(radians); }
WS_INLINE float sineOf(float radians) { return sinf(radians); }
#endif

}  // namespace detail

template <class W>
struct NormalPair {
  W cosine, sine;
};

// Each fraction is given by its leading bits.
WS_INLINE NormalPair<double> boxMullerInDouble(uint64_t radiusBits, uint64_t turnBits) {
  const double radius = detail::squareRoot(detail::minusTwiceLog(double((radiusBits >> 11) + 1) * 0x1p-53));
  return {radius * detail::cosineOf(turnBits), radius * detail::sineOf(turnBits)};
}

// The fractions come wrapped into [-1/2, 1/2), where one just below 1 keeps its precision. `wrapped` is not 0, and
// `turn` is in units of 2^-32.
WS_INLINE NormalPair<float> boxMullerInFloat(float wrapped, int32_t turn) {
  // The GPU's logarithm has no relative accuracy near 1, so a series stands in for it there.
  const float series = wrapped * polynomial(wrapped, {1.f / 2, -2.f / 3, 1.f, -2.f});
  // This adds 1 to a negative fraction, and spares a comparison.
  const float elsewhere = detail::minusTwiceLog(wrapped + fast::saturate(wrapped * -0x1p100f));
  // Read as integers, the floats in (-1/32, 0) are the lowest of all, so one comparison finds them.
  const bool isNearOne = bitCast<int32_t>(wrapped) < bitCast<int32_t>(-1.f / 32);
  const float radius = detail::squareRoot(isNearOne ? series : elsewhere);
  const float angle = float(turn) * (6.28318531f * 0x1p-32f);
  return {radius * detail::cosineOf(angle), radius * detail::sineOf(angle)};
}

}  // namespace warpstep
