#pragma once

#include "core/ops/copy.h"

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
  // Without it, `out` starts from zeros.
  bool accumulate;

  // `rows` for an index out of range.
  WS_INLINE uint32_t rowOf(int64_t index) const { return uint32_t(uint64_t(index) < uint64_t(rows) ? index : rows); }
  Fill clearing() const { return {{out, false, false, 1, {rows * rowLength}, {1}}, 0}; }

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

}  // namespace warpstep
