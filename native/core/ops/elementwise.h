#pragma once

#include "core/ops/op.h"
#include "math/elementwise.h"

namespace warpstep {

// out = a (kind) b over views of one shape, computed in the type that suits `out`. Without `b`, `scalar` stands in.
struct Elementwise {
  Arithmetic kind;
  Strided out, a, b;
  Scalar scalar;

  template <class Fn>
  void withComputeType(Fn&& fn) const {
    if (out.dtype == DType::Float64)
      fn(double{});
    else if (Floats::has(out.dtype))
      fn(float{});
    else
      fn(int64_t{});
  }

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

}  // namespace warpstep
