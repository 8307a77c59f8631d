// Every elementwise op, and every elementwise step of a gradient, as a formula of one to three numbers.
#pragma once

#include "math/dtype.h"
#include "math/fast.h"

namespace warpstep {

WS_NAMED_ENUM(Formula, Add, Sub, Mul, Neg, Abs, Maximum, Minimum, Clamp, Where, Less, LessEqual, Equal, NotEqual, Div,
              DivBackward, Rescale, AbsBackward, MaximumBackward, ClampBackward, Ties, Pow, PowBackward, Exp, Log, Sqrt,
              SqrtBackward, Relu, ReluBackward, Sigmoid, SigmoidBackward, Tanh, TanhBackward, Silu, SiluBackward, Gelu,
              GeluBackward, GeluTanh, GeluTanhBackward)

constexpr int kMaxArity = 3;

template <Formula F>
struct FormulaTag {};

// T is float or double.
#define WS_FORMULA(Name, ...)                                               \
  template <class T, class = std::enable_if_t<std::is_floating_point_v<T>>> \
  WS_INLINE T evaluate(FormulaTag<Formula::Name>, __VA_ARGS__)

// T may also be int64_t.
#define WS_NUMBER_FORMULA(Name, ...) \
  template <class T>                 \
  WS_INLINE T evaluate(FormulaTag<Formula::Name>, __VA_ARGS__)

// Integers wrap, which C++ promises only for unsigned ones.
template <class T>
using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;

WS_NUMBER_FORMULA(Add, T a, T b) { return T(Wrapping<T>(a) + Wrapping<T>(b)); }
WS_NUMBER_FORMULA(Sub, T a, T b) { return T(Wrapping<T>(a) - Wrapping<T>(b)); }
WS_NUMBER_FORMULA(Mul, T a, T b) { return T(Wrapping<T>(a) * Wrapping<T>(b)); }
WS_NUMBER_FORMULA(Neg, T x) { return T(-Wrapping<T>(x)); }

WS_FORMULA(Div, T a, T b) { return a / b; }
// The divisor's gradient. Dividing twice keeps b * b from overflowing.
WS_FORMULA(DivBackward, T grad, T a, T b) { return -grad * (a / b / b); }

// A masked element's gradient stays 0, whatever the factor.
WS_FORMULA(Rescale, T grad, T factor) { return grad == 0 ? T(0) : grad * factor; }

// Subtracting from 0 turns -0 into 0.
WS_NUMBER_FORMULA(Abs, T x) { return x <= 0 ? T(0 - Wrapping<T>(x)) : x; }
WS_FORMULA(AbsBackward, T grad, T x) { return grad * (x > 0 ? T(1) : x < 0 ? T(-1) : T(0)); }

// These pass a NaN on, from either side.
WS_NUMBER_FORMULA(Maximum, T a, T b) { return (a > b) | (a != a) ? a : b; }
WS_NUMBER_FORMULA(Minimum, T a, T b) { return (a < b) | (a != a) ? a : b; }
// The gradient of a. A tie shares it.
WS_FORMULA(MaximumBackward, T grad, T a, T b) { return a < b ? T(0) : a == b ? grad * T(0.5) : grad; }

WS_FORMULA(Clamp, T x, T lowest, T highest) {
  const T raised = x < lowest ? lowest : x;
  return raised > highest ? highest : raised;
}
WS_FORMULA(ClampBackward, T grad, T x, T y) { return x == y ? grad : T(0); }

// 1 where x is the value that a max or min picked.
WS_FORMULA(Ties, T x, T picked) { return (x == picked) | (x != x) ? T(1) : T(0); }

WS_NUMBER_FORMULA(Where, T condition, T a, T b) { return condition != 0 ? a : b; }
WS_NUMBER_FORMULA(Less, T a, T b) { return a < b ? T(1) : T(0); }
WS_NUMBER_FORMULA(LessEqual, T a, T b) { return a <= b ? T(1) : T(0); }
WS_NUMBER_FORMULA(Equal, T a, T b) { return a == b ? T(1) : T(0); }
WS_NUMBER_FORMULA(NotEqual, T a, T b) { return a != b ? T(1) : T(0); }

// The common exponents skip pow, which takes longer than the memory traffic.
template <class T>
WS_INLINE T power(T x, T exponent) {
  return exponent == 2 ? x * x : exponent == 1 ? x : exponent == 3 ? x * x * x : pow(x, exponent);
}
// `lowerPower` is x to the power of exponent - 1.
template <class T>
WS_INLINE T powerGradient(T grad, T lowerPower, T exponent) {
  return exponent == 0 ? T(0) : grad * (exponent * lowerPower);
}
// The exponent is the same for every element.
WS_FORMULA(Pow, T x, T exponent) { return power(x, exponent); }
WS_FORMULA(PowBackward, T grad, T x, T exponent) { return powerGradient(grad, power(x, exponent - 1), exponent); }

WS_FORMULA(Exp, T x) { return exp(x); }
WS_FORMULA(Log, T x) { return log(x); }

WS_FORMULA(Sqrt, T x) { return sqrt(x); }
WS_FORMULA(SqrtBackward, T grad, T y) { return grad / (2 * y); }

WS_FORMULA(Relu, T x) { return x <= 0 ? T(0) : x; }
WS_FORMULA(ReluBackward, T grad, T y) { return y <= 0 ? T(0) : grad; }

template <class T>
WS_INLINE T logistic(T x) {
  return fast::reciprocal(1 + exp(-x));
}
WS_FORMULA(Sigmoid, T x) { return logistic(x); }
WS_FORMULA(SigmoidBackward, T grad, T y) { return grad * (1 - y) * y; }

WS_FORMULA(Tanh, T x) { return tanh(x); }
WS_FORMULA(TanhBackward, T grad, T y) { return grad * (1 - y * y); }

WS_FORMULA(Silu, T x) { return x * logistic(x); }
WS_FORMULA(SiluBackward, T grad, T x) {
  const T gate = logistic(x);
  return grad * gate * (1 + x * (1 - gate));
}

template <class T>
WS_INLINE T normalCdf(T x) {
  return T(0.5) + T(0.5) * erf(x * T(M_SQRT1_2));
}
constexpr double kNormalPeak = M_2_SQRTPI * M_SQRT1_2 / 2;
template <class T>
WS_INLINE T normalDensity(T x) {
  return T(kNormalPeak) * fast::exp(T(-0.5) * x * x);
}
template <class T>
WS_INLINE T geluGradient(T grad, T x, T cdf, T density) {
  return grad * (cdf + x * density);
}
WS_FORMULA(Gelu, T x) { return x * normalCdf(x); }
WS_FORMULA(GeluBackward, T grad, T x) { return geluGradient(grad, x, normalCdf(x), normalDensity(x)); }

// (1 + tanh(u)) / 2 is logistic(2u), which is cheaper and does not cancel. Here 2u = x (linear + cubic x²).
constexpr double kGeluLinear = 2 * M_2_SQRTPI * M_SQRT1_2, kGeluCubic = 0.044715 * kGeluLinear;
WS_FORMULA(GeluTanh, T x) { return x * logistic(x * (T(kGeluLinear) + T(kGeluCubic) * x * x)); }
WS_FORMULA(GeluTanhBackward, T grad, T x) {
  const T gate = logistic(x * (T(kGeluLinear) + T(kGeluCubic) * x * x));
  const T bell = x * gate * (1 - gate);
  return grad * (gate + T(kGeluLinear) * bell + T(3 * kGeluCubic) * bell * x * x);
}

}  // namespace warpstep
