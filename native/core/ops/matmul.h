#pragma once

#include "core/ops/op.h"

namespace warpstep {

// A matrix, or a batch of them, row-major unless `transposed`. Strides are in elements.
struct Matrix : Dense {
  bool transposed;
  // The leading dimension: from one row to the next, or one column if `transposed`. 0 means that there are no gaps.
  int64_t leading = 0;
  int64_t batchStride = 0;

  int64_t leadingFor(int64_t rows, int64_t columns) const { return leading ? leading : transposed ? rows : columns; }
};

// out[m, n] = a[m, k] b[k, n] + bias[n] for each of `batches`, added to what `out` holds if `accumulate`. No extent is
// 0. `out` is row-major, of the inputs' dtype or float32. `runOnCpu` may be called from inside a `parallelFor` task.
struct Matmul {
  int64_t m, n, k;
  Matrix a, b;
  Dense out;
  bool accumulate;
  int64_t outLeading = 0, outBatchStride = 0;
  int64_t batches = 1;
  // Optional, and of `out`'s dtype.
  Dense bias{};
  // For 16-bit factors with their leading dimensions given: a GPU then uses no cuBLAS, and always rounds once.
  bool small = false;

  Matrix result() const { return {out, false, outLeading, outBatchStride}; }

  // The product of `count` of the batches, from `first` on.
  Matmul part(int64_t first, int64_t count) const {
    Matmul part = *this;
    part.a.data = a.from(first * a.batchStride).data;
    part.b.data = b.from(first * b.batchStride).data;
    part.out = out.from(first * outBatchStride);
    part.batches = count;
    return part;
  }

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

// Copies row-major matrices of 16-bit elements into the corners of dense ones, whose other elements become 0. The rows
// of those are whole aligned packs of 16 bytes.
struct PadMatrices {
  static constexpr int kMostItems = 3;
  struct Item {
    const uint16_t* from;
    uint16_t* to;
    int64_t rows, columns, leading, paddedRows, paddedColumns;
  };
  Item items[kMostItems];
  int count = 0;

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

namespace cuda {
// Loads cuBLAS.
int blasVersion();
void multiplySmallMatrices(Stream& stream, const Matmul& op);
}  // namespace cuda

}  // namespace warpstep
