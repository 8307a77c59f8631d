// Walks strided views with 32-bit indices.
#pragma once

#include "core/layout.h"
#include "cuda/kernel/divider.cuh"

namespace warpstep::cuda {

template <int Views, class Int = int32_t>
struct Indexer {
  int rank;
  Int size;
  Divider<Int> shape[kMaxRank];
  Int strides[Views][kMaxRank];

  explicit Indexer(const Layout<Views>& layout) : rank(layout.rank), size(Int(layout.size)) {
    for (int dim = 0; dim < rank; ++dim) {
      shape[dim] = Divider<Int>(layout.shape[dim]);
      for (int view = 0; view < Views; ++view) strides[view][dim] = Int(layout.strides[view][dim]);
    }
  }

  struct Offsets {
    Int of[Views];
  };
  WS_DEVICE Offsets operator()(Int index) const {
    Offsets offsets{};
#pragma unroll
    for (int dim = 0; dim < kMaxRank; ++dim) {
      if (dim == rank) break;
      const auto [rest, position] = shape[dim](index);
      index = rest;
#pragma unroll
      for (int view = 0; view < Views; ++view) offsets.of[view] += position * strides[view][dim];
    }
    return offsets;
  }
};

// Calls run(piece, offsets) for pieces of the layout in which every index and offset fits 31 bits, with room to spare.
template <int Views, class Run>
void forEachSmallPiece(const Layout<Views>& layout, const Run& run, std::array<int64_t, size_t(Views)> offsets = {}) {
  int longest = 0;
  int64_t longestReach = 0, reach = 0;
  for (int dim = 0; dim < layout.rank; ++dim) {
    int64_t stride = 1;
    for (const auto& strides : layout.strides) stride = std::max(stride, strides[dim]);
    const int64_t own = (layout.shape[dim] - 1) * stride;
    reach += own;
    if (own > longestReach) longest = dim, longestReach = own;
  }
  if (std::max(reach, layout.size) <= 1 << 30) return run(layout, offsets);
  const int64_t extent = layout.shape[longest];
  for (const int64_t length : {extent / 2, extent - extent / 2}) {
    Layout<Views> half = layout;
    half.shape[longest] = length;
    half.size = layout.size / extent * length;
    forEachSmallPiece(half, run, offsets);
    for (int view = 0; view < Views; ++view) offsets[view] += length * layout.strides[view][longest];
  }
}

template <int Views, class Visit>
__global__ void visitElements(Indexer<Views> indexer, std::array<int64_t, Views> starts, Visit visit) {
  awaitEarlierKernels();
  const int32_t index = blockIdx.x * kBlock + threadIdx.x;
  if (index >= indexer.size) return;
  const auto offsets = indexer(index);
  int64_t at[Views];
#pragma unroll
  for (int view = 0; view < Views; ++view) at[view] = starts[view] + offsets.of[view];
  visit(at);
}

// The path for anything: calls visit(offsets) on the device, a thread per element.
template <int Views, class Visit>
void forEachElement(Stream& stream, const Layout<Views>& layout, const Visit& visit) {
  forEachSmallPiece(layout, [&](const Layout<Views>& piece, const auto& starts) {
    launch(stream, visitElements<Views, Visit>, {divideUp(piece.size, kBlock)}, Indexer<Views>(piece), starts, visit);
  });
}

}  // namespace warpstep::cuda
