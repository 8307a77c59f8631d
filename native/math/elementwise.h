#pragma once

#include "math/number.h"

namespace warpstep {

// In the order of lib/ops/general/elementwise.ts.
enum class Arithmetic { Add, Multiply, Relu, ReluBackward };

// T is float, double or int64_t. Integers wrap, and relu passes NaN on.
template <class T>
WS_INLINE T applyArithmetic(Arithmetic kind, T a, T b) {
  using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
  if (kind == Arithmetic::Add) return T(Wrapping(a) + Wrapping(b));
  if (kind == Arithmetic::Multiply) return T(Wrapping(a) * Wrapping(b));
  if (kind == Arithmetic::Relu) return a <= 0 ? T(0) : a;
  return b <= 0 ? T(0) : a;
}

}  // namespace warpstep
