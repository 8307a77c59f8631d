// Ops along one dimension of a dense array.
#pragma once

#include "core/ops/op.h"

namespace warpstep {

// x is [outer, length, inner] and out is [outer, inner].
struct Sum {
  int64_t outer, length, inner;
  Dense x, out;
  bool accumulate;

  WS_INLINE void store(int64_t index, double total) const {
    Floats::store(out.data, out.dtype, index,
                  accumulate ? total + Floats::load<double>(out.data, out.dtype, index) : total);
  }

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

struct Softmax {
  int64_t rows, length;
  Dense x, out;

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

struct Argmax {
  int64_t rows, length;
  Dense x, out;

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

// A row whose index is out of range becomes zeros.
struct IndexSelect {
  int64_t rows, rowBytes, count;
  Dense x, indices, out;
  FaultSink faults;

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

}  // namespace warpstep
