// Cheaper forms of the formulas whose library functions take a GPU longer than their memory traffic. Moving a 16-bit
// element takes about as long as 30 instructions, of which a third go to loading, converting and storing it.
//
// The forms for 16-bit results are good to about 1e-6 before they are rounded, which is 1/500 of float16's spacing.
#pragma once

#include "cuda/kernel/launch.cuh"
#include "math/elementwise.h"
#include "math/polynomial.h"

namespace warpstep::cuda {
namespace shortcuts {

constexpr float kLn2 = 0.693147181f;

// One instruction. Subnormal results become 0.
WS_DEVICE float hardwareExp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The hardware's logarithm has no relative accuracy near 1, so a series stands in for it there.
WS_DEVICE float narrowLog(float x) {
  const float d = x - 1, series = d * polynomial(d, {-1.f / 6, 1.f / 5, -1.f / 4, 1.f / 3, -1.f / 2, 1.f});
  const float elsewhere = __log2f(x) * kLn2;
  return fabsf(d) < 0.125f ? series : elsewhere;
}

// 1 - 2 / (e^2x + 1) cancels near 0, so a series stands in for it there.
WS_DEVICE float narrowTanh(float x) {
  const float series = x * polynomial(x * x, {-17.f / 315, 2.f / 15, -1.f / 3, 1.f});
  const float elsewhere = fmaf(fast::reciprocal(hardwareExp2(x * (2 / kLn2)) + 1), -2, 1);
  return fabsf(x) < 0.25f ? series : elsewhere;
}

// A minimax polynomial gives log2 of the smaller tail. It was fitted up to 6.5, and keeps falling beyond.
WS_DEVICE float narrowNormalCdf(float x) {
  const float tail =
      hardwareExp2(polynomial(fabsf(x), {-2.12411228e-06f, 3.0919818e-05f, -0.000146431691f, -0.000231271209f,
                                         0.00718322465f, -0.0525753578f, -0.459184071f, -1.15110762f, -1.f}));
  return x > 0 ? 1 - tail : tail;
}

// 2^(y log2 x), for a y up to about 4 in size that is not whole. The logarithm's rounding would grow with the result's
// exponent, so what it misses of x is measured and put back.
WS_DEVICE float narrowPower(float x, float y) {
  const float logarithm = __log2f(x), product = __fmul_rn(y, logarithm), rough = exp2f(product);
  const float missed = fmaf(x, hardwareExp2(-logarithm), -1);
  const float correction = fmaf(y, missed, fmaf(kLn2, fmaf(y, logarithm, -product), 1));
  // What is missed is not small for 0, infinity and the ends of the range, where the hardware flushes.
  return fabsf(missed) < 0x1p-10f ? rough * correction : rough;
}

// x^n by squaring, for n from -7 to 7.
WS_DEVICE float narrowWholePower(float x, int n) {
  float inverse;
  asm("rcp.approx.f32 %0, %1;" : "=f"(inverse) : "f"(x));
  const float base = n < 0 ? inverse : x, square = base * base;
  return (abs(n) & 1 ? base : 1) * (abs(n) & 2 ? square : 1) * (abs(n) & 4 ? square * square : 1);
}

// x^y within a few ulps of float, for an x that is not negative and a finite y that is not 0.
// The logarithm is kept as a sum of two floats.
WS_DEVICE float widePower(float x, float y) {
  // x = mantissa × 2^exponent, with the mantissa in [√½, √2).
  const bool isSubnormal = x < FLT_MIN;
  const int bits = __float_as_int(isSubnormal ? x * 0x1p24f : x), exponentBits = (bits - 0x3f3504f3) & ~0x7fffff;
  const float mantissa = __int_as_float(bits - exponentBits);
  const float exponent = fmaf(float(exponentBits), 0x1p-23f, isSubnormal ? -24.f : 0.f);

  // log2(mantissa) = (2 / ln 2) atanh(s), where s = (mantissa - 1) / (mantissa + 1).
  constexpr float kScale = 2.88539004f, kScaleRest = 3.85192598e-08f;
  const float excess = mantissa - 1, inverse = fast::reciprocal(mantissa + 1), s = __fmul_rn(excess, inverse);
  const float sRest = inverse * fmaf(-s, excess, fmaf(-2, s, excess));
  const float higherTerms = polynomial(s * s, {0.339201559f, 0.411757879f, 0.57708208f, 0.961796682f, kScaleRest});
  const float high = fmaf(s, kScale, exponent);
  const float low = fmaf(s, higherTerms, fmaf(sRest, kScale, fmaf(s, kScale, exponent - high)));

  // The result is 2^fraction × (2^half)². Adding kRounder leaves `half`, with float's bias, in the lowest bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  const float rounded = fminf(fmaxf((high + low) * (0.5f * y), -100), 100) + kRounder;
  const float fraction = fmaf(y, low, fmaf(y, high, -2 * (rounded - kRounder)));
  const float scale = __int_as_float(__float_as_uint(rounded) << 23);
  const float result = hardwareExp2(fraction) * scale * scale;
  const float atEnds = y > 0 ? x : fast::reciprocal(x);
  return (x > 0) & (x < INFINITY) ? result : atEnds;
}

// The library's float64 functions spend two instructions on each coefficient, and a warp usually takes both branches
// of its tanh. These minimax coefficients lie in constant memory, from which each takes one.
static __constant__ double kExpSeries[] = {2.0914686968086876e-09,
                                           2.5105217004720745e-08,
                                           2.75572736431103e-07,
                                           2.7557255400206422e-06,
                                           2.4801587325547743e-05,
                                           0.00019841269874820627,
                                           0.0013888888888883748,
                                           0.008333333333326136,
                                           0.04166666666666667,
                                           0.1666666666666667,
                                           0.5};
static __constant__ double kTailAbove[] = {8.184495074770066e-05, 0.0016273324378769179, 0.014684221927793051,
                                           0.07659155622055314,   0.24393650935535177,   0.45364279843160793,
                                           0.39894228040143326};
static __constant__ double kTailBelow[] = {
    0.0001636894828582146, 0.003385288978621275, 0.03206909920789174, 0.17864593183669594,
    0.6276472923402238,    1.3834043413822594,   1.7637709337892293,  1.};

// e^x = scale × (1 + rest), for x from -700 to 700.
struct Exponential {
  double scale, rest;

  WS_DEVICE explicit Exponential(double x) {
    // x = n ln 2 + r. Adding kRounder leaves n, with double's bias, in the lowest bits.
    constexpr double kRounder = 0x1.8p52 + 1023;
    const double rounded = fma(x, M_LOG2E, kRounder), n = rounded - kRounder;
    const double r = fma(n, -2.3190468138462996e-17, fma(n, -M_LN2, x));
    scale = bitCast<double>(bitCast<uint64_t>(rounded) << 52);
    rest = fma(r * r, polynomial(r, kExpSeries), r);
  }
};

// For a normal x. It is good to about 2^-40, or to an ulp if Precise.
template <bool Precise>
WS_DEVICE double reciprocal(double x) {
  double rough;
  asm("rcp.approx.ftz.f64 %0, %1;" : "=d"(rough) : "d"(x));
  const double error = fma(-rough, x, 1.);
  return fma(rough, Precise ? fma(error, error, error) : error, rough);
}

// m / (m + 2), where m = e^2|x| - 1. It is good to two ulps.
WS_DEVICE double doubleTanh(double x) {
  const Exponential power(2 * (fabs(x) > 20 ? 20 : fabs(x)));
  const double m = fma(power.scale, power.rest, power.scale - 1), inverse = reciprocal<false>(m + 2);
  const double quotient = m * inverse, remainder = fma(-quotient, m, fma(-2., quotient, m));
  return copysign(fma(remainder, inverse, quotient), x);
}

// The standard normal distribution at x. Its smaller tail is e^(-x²/2) × (1/2 - |x| × a rational function).
struct Normal {
  double cdf, density;

  WS_DEVICE explicit Normal(double x) {
    const bool underflows = fabs(x) > 37;
    const double a = underflows ? 37 : fabs(x);
    const Exponential power(-0.5 * a * a);
    const double bell = underflows ? 0 : fma(power.scale, power.rest, power.scale);
    const double above = polynomial(a, kTailAbove);
    const double below = polynomial(a, kTailBelow);
    const double tail = bell * fma(-a * above, reciprocal<true>(below), 0.5);
    cdf = x > 0 ? 1 - tail : tail;
    density = kNormalPeak * bell;
  }
};

// Calls use(a function that raises its argument to the power of y). The choice is made once for all elements.
template <class W, class Use>
WS_DEVICE void withPower(W y, bool narrow, Use use) {
  // For a y that is not whole, pow takes -∞ for ∞, and -0 for 0.
  const auto rootable = [](W x) { return x == W(-INFINITY) ? W(INFINITY) : x; };
  if (y == 2) return use([](W x) { return x * x; });
  if (y == 1) return use([](W x) { return x; });
  if (y == 3) return use([](W x) { return x * x * x; });
  if (y == W(0.5)) return use([=](W x) { return sqrt(rootable(x) + 0); });
  if (y == W(-0.5)) return use([=](W x) { return rsqrt(rootable(x) + 0); });
  if constexpr (std::is_same_v<W, float>) {
    if (!(fabsf(y) > 0)) return use([=](W x) { return (x == 1) | (y == 0) ? 1 : y; });
    if (narrow && y == truncf(y) && fabsf(y) < 8) return use([=](W x) { return narrowWholePower(x, int(y)); });
    if (narrow && fabsf(y) < 4) return use([=](W x) { return narrowPower(rootable(x), y); });
  }
  if (y == -1) return use([](W x) { return 1 / x; });
  if constexpr (std::is_same_v<W, double>) {
    use([=](W x) { return pow(x, y); });
  } else {
    // From 2^40 on, every y is even and gives 0, 1 or ∞.
    y = fminf(fmaxf(y, -0x1p40f), 0x1p40f);
    const bool isWhole = y == truncf(y), isOdd = isWhole && y * 0.5f != truncf(y * 0.5f);
    const uint32_t keptSign = isOdd ? 0x80000000 : 0;
    const float lowestBase = isWhole ? -INFINITY : 0;
    use([=](W x) {
      const uint32_t bits = __float_as_uint(widePower(fabsf(x), y)) | (__float_as_uint(x) & keptSign);
      return (x < lowestBase) & (x > -INFINITY) ? NAN : __uint_as_float(bits);
    });
  }
}

}  // namespace shortcuts

// Calls use(a function of the formula's inputs that gives its value). `narrow` says that this will be rounded to 16
// bits. `last` is any element of the last input, which for the powers is one number.
template <Formula F, class W, class Use>
WS_DEVICE void withCheapestForm(FormulaTag<F> tag, [[maybe_unused]] bool narrow, [[maybe_unused]] W last, Use use) {
  using namespace shortcuts;
  [[maybe_unused]] constexpr bool kIsDouble = std::is_same_v<W, double>;
  if constexpr (F == Formula::Pow) {
    withPower(last, narrow, [&](auto raise) { use([=](W x, W) { return raise(x); }); });
  } else if constexpr (F == Formula::PowBackward) {
    withPower(last - 1, narrow,
              [&](auto raise) { use([=](W grad, W x, W) { return powerGradient(grad, raise(x), last); }); });
  } else if constexpr (F == Formula::Tanh && kIsDouble) {
    use([](W x) { return doubleTanh(x); });
  } else if constexpr (F == Formula::Gelu && kIsDouble) {
    use([](W x) { return x * Normal(x).cdf; });
  } else if constexpr (F == Formula::GeluBackward && kIsDouble) {
    use([](W grad, W x) {
      const Normal normal(x);
      return geluGradient(grad, x, normal.cdf, normal.density);
    });
  } else {
    if constexpr (std::is_same_v<W, float>) {
      if constexpr (F == Formula::Log) {
        if (narrow) return use([](W x) { return narrowLog(x); });
      } else if constexpr (F == Formula::Tanh) {
        if (narrow) return use([](W x) { return narrowTanh(x); });
      } else if constexpr (F == Formula::Gelu) {
        if (narrow) return use([](W x) { return x * narrowNormalCdf(x); });
      } else if constexpr (F == Formula::GeluBackward) {
        if (narrow) return use([](W grad, W x) { return geluGradient(grad, x, narrowNormalCdf(x), normalDensity(x)); });
      }
    }
    use([=](auto... inputs) { return evaluate(tag, inputs...); });
  }
}

}  // namespace warpstep::cuda
