#pragma once

#include "core/ops/op.h"

namespace warpstep {

// A row whose index is out of range becomes zeros.
struct IndexSelect {
  int64_t rows, rowBytes, count;
  Dense x, indices, out;
  FaultSink faults;

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

// out[indices[i]] += x[i], in an order that depends on the indices alone. An index out of range is skipped, since the
// IndexSelect that this is the gradient of has reported it. `out` has x's dtype or the wide one.
struct IndexAdd {
  int64_t rows, rowLength, count;
  Dense x, indices, out;

  // `rows` for an index out of range.
  WS_INLINE uint32_t rowOf(int64_t position) const {
    const int64_t row = Integers::load<int64_t>(indices.data, indices.dtype, position);
    return uint32_t(row >= 0 && row < rows ? row : rows);
  }

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

}  // namespace warpstep
