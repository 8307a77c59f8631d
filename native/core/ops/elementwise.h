#pragma once

#include "core/dispatch.h"
#include "core/layout.h"
#include "core/ops/op.h"
#include "math/formula_dispatch.h"

namespace warpstep {

// The dtypes that views may have when a formula is worked out in W.
template <class W>
using ElementsFor = std::conditional_t<
    std::is_same_v<W, float>, TypeList<float, Half, BFloat16, Bool>,
    std::conditional_t<std::is_same_v<W, int64_t>, TypeList<int32_t, int64_t, uint8_t, int16_t, int8_t, Bool>,
                       TypeList<float, Half, BFloat16, double, int32_t, int64_t, uint8_t, int16_t, int8_t, Bool>>>;

// out = formula(inputs), over views of one shape. An input may coincide with `out`.
struct Elementwise {
  Formula formula;
  // It is worked out in the widest type of this dtype's kind, or in float for floats of up to 32 bits.
  DType dtype;
  int arity;
  Strided out;
  // Where a view has no data, its scalar stands in.
  Strided views[kMaxArity];
  Scalar scalars[kMaxArity];

  // View 0 is `out`.
  using Loops = Layout<1 + kMaxArity>;
  Loops loops() const { return Loops({&out, &views[0], &views[1], &views[2]}); }

  // Calls fn(a zero of the working type, the arity as an integral_constant).
  template <class Fn>
  void dispatchSignature(Fn&& fn) const {
    const auto withArity = [&](auto zero) {
      if (arity == 1)
        fn(zero, std::integral_constant<int, 1>{});
      else if (arity == 2)
        fn(zero, std::integral_constant<int, 2>{});
      else
        fn(zero, std::integral_constant<int, 3>{});
    };
    if (dtype == DType::Float64)
      withArity(double{});
    else if (Floats::has(dtype))
      withArity(float{});
    else
      withArity(int64_t{});
  }

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

}  // namespace warpstep
