#pragma once

#include "core/layout.h"
#include "core/ops/copy.h"

namespace warpstep::cuda {

constexpr int kTo = 0, kFrom = 1;
// What copyFewChannels takes.
constexpr int64_t kMostChannels = 40;

// For a copy whose destination is contiguous along dimension 0 and whose source is along `dim`. Each returns false if
// it has no kernel for the copy.
bool copyByTiles(Stream& stream, const Copy& copy, const Layout<2>& layout, int dim);
bool copyByRaggedTiles(Stream& stream, const Copy& copy, const Layout<2>& layout, int dim);
bool copyFewChannels(Stream& stream, const Copy& copy, const Layout<2>& layout, int dim);

// For rows that are not whole packs, if the destination is contiguous and no bits change. Returns false otherwise.
bool copyOddRows(Stream& stream, const Copy& copy, const Layout<2>& layout);

// The dimensions other than 0 and `dim`, which may be 0 too.
inline Layout<2> batchOf(Layout<2> layout, int dim) {
  int kept = 0;
  layout.size /= layout.shape[0] * (dim == 0 ? 1 : layout.shape[dim]);
  for (int other = 1; other < layout.rank; ++other) {
    if (other == dim) continue;
    layout.shape[kept] = layout.shape[other];
    for (auto& strides : layout.strides) strides[kept] = strides[other];
    ++kept;
  }
  layout.rank = kept;
  return layout;
}

// Whether every run of a view along its contiguous dimension is whole, aligned packs of `length` elements.
inline bool runsAreWholePacks(const Layout<2>& layout, int view, int contiguousDim, const Dense& data, int length) {
  bool whole = layout.strides[view][contiguousDim] == 1 && layout.shape[contiguousDim] % length == 0 &&
               reinterpret_cast<uintptr_t>(data.data) % (length * sizeOf(data.dtype)) == 0;
  for (int dim = 0; dim < layout.rank; ++dim) whole &= dim == contiguousDim || layout.strides[view][dim] % length == 0;
  return whole;
}

}  // namespace warpstep::cuda
