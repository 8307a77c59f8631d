#pragma once

#include "core/ops/op.h"
#include "math/copy.h"

namespace warpstep {

// Two views of one shape on one device that do not overlap.
struct Copy {
  Strided destination, source;

  SignFlips flips() const {
    const bool real = destination.negated != source.negated;
    return {real, real != (destination.conjugated != source.conjugated)};
  }
  bool movesBitsOnly() const { return destination.dtype == source.dtype && !flips().any(); }

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

struct Fill {
  Strided destination;
  double value;

  // The element to store, in the low bytes.
  int64_t bits() const {
    alignas(8) char element[8] = {};
    AnyType::store(element, destination.dtype, 0, destination.negated ? -value : value);
    return bitCast<int64_t>(element);
  }

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

}  // namespace warpstep
