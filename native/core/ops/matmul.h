#pragma once

#include "core/ops/op.h"

namespace warpstep {

// A dense matrix, row-major unless `transposed`.
struct Matrix : Dense {
  bool transposed;
};

// out[m, n] = a[m, k] b[k, n], added to what `out` holds if `accumulate`. No extent is 0.
// `out` is row-major, of the inputs' dtype or float32.
struct Matmul {
  int64_t m, n, k;
  Matrix a, b;
  Dense out;
  bool accumulate;

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

namespace cuda {
// Loads cuBLAS.
int blasVersion();
}  // namespace cuda

}  // namespace warpstep
