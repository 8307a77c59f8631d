// Ops over lists of dense tensors.
#pragma once

#include "core/ops/op.h"
#include "math/table.h"

namespace warpstep {

struct alignas(16) ListEntry {
  Dense tensor;
  // What it is copied to or from: a tensor of its own, or a place in one flat array that is named at launch.
  Dense partner;
  // Optional. While it is not 0, a copy leaves this entry out.
  const double* skipIf;
  int64_t flatOffset;
  int64_t size;
  int32_t firstChunk;
};

using CheckedFloats = TypeList<float, Half, BFloat16, double, E5M2>;

struct CopyList {
  TableView<ListEntry> table;
  Dense flat;
  bool intoTensors;
  Dense skipIf;
  // No element at either end has more than 2 bytes.
  bool narrow;

  struct Ends {
    Dense to, from;
  };
  // Both ends point at the chunk's first element.
  WS_INLINE Ends ends(const Chunk<ListEntry>& chunk) const {
    const Dense tensor = chunk.entry.tensor.from(chunk.begin);
    const Dense partner =
        flat ? flat.from(chunk.entry.flatOffset + chunk.begin) : chunk.entry.partner.from(chunk.begin);
    return intoTensors ? Ends{tensor, partner} : Ends{partner, tensor};
  }
  WS_INLINE bool skips(const ListEntry& entry) const {
    return (skipIf && *skipIf.as<int32_t>() != 0) || (entry.skipIf && *entry.skipIf != 0);
  }

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

struct ZeroList {
  TableView<ListEntry> table;

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

struct CheckFinite {
  TableView<ListEntry> table;
  int64_t stride;
  Dense flag;
  bool clear;

  // Looks at the chunk's checked elements number `first`, `first + step` and so on.
  WS_INLINE bool allFinite(const Chunk<ListEntry>& chunk, int first, int step) const {
    bool finite = true;
    const Dense& tensor = chunk.entry.tensor;
    for (int64_t i = roundUp(chunk.begin, stride) + first * stride; i < chunk.begin + chunk.length;
         i += step * stride) {
      finite &= fabs(CheckedFloats::load<double>(tensor.data, tensor.dtype, i)) < INFINITY;
    }
    return finite;
  }

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

}  // namespace warpstep
