#pragma once

#include "math/dtype.h"

namespace warpstep {

WS_NAMED_ENUM(Arithmetic, Add, Mul, Relu, ReluBackward)

// T is float, double or int64_t. Integers wrap, and relu passes NaN on.
template <class T>
WS_INLINE T applyArithmetic(Arithmetic kind, T a, T b) {
  using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
  if (kind == Arithmetic::Add) return T(Wrapping(a) + Wrapping(b));
  if (kind == Arithmetic::Mul) return T(Wrapping(a) * Wrapping(b));
  if (kind == Arithmetic::Relu) return a <= 0 ? T(0) : a;
  return b <= 0 ? T(0) : a;
}

}  // namespace warpstep
