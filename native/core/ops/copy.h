#pragma once

#include <vector>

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

// Copies parts, none of them empty, to consecutive slices of `destination` along `dim`, which they fill.
struct Concat {
  // The same in lib/ops/general/concat.ts.
  static constexpr int kMostParts = 16;
  Strided destination;
  int dim;
  std::vector<Strided> parts;

  template <class Visit>
  void forEachCopy(Visit visit) const {
    Strided slice = destination;
    for (const Strided& part : parts) {
      slice.shape[dim] = part.shape[dim];
      visit(Copy{slice, part});
      slice.data = slice.from(part.shape[dim] * slice.strides[dim]).data;
    }
  }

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
