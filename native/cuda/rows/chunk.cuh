// A row is shared by a group of threads that may pass over it several times, and a thread's share is cut into chunks.
// The first chunks are loaded together and stay in registers. Those of a longer row are read again in every pass.
//
// PackedRow and ElementRow cut rows in different ways, behind one interface:
//   forEach(visit)            calls visit(chunk) for this thread's chunks, in the order of their columns
//   forEachCached(visit), forEachUncached(visit)
//   forEachPlace(slots, visit)   the same without the values, for what is done once for many rows
//   store(row, chunk, values)
//   loadColumns(array, chunk, absent, values)   the chunk's elements of an optional array of one row
//   zeroOutside(chunk, values)                  clears the values that stand for no element of the row
//   forgetValues()                              between passes, frees the registers of input 0's widened values
#pragma once

#include "cuda/kernel/pack.cuh"
#include "cuda/rows/group.cuh"
#include "math/operand.h"

namespace warpstep::cuda {

template <class W, int Inputs, int N>
struct Chunk {
  static constexpr int kLength = N;
  // Known at compile time, as is the slot of a cached chunk.
  bool isCached;
  // Tells a thread's chunks apart.
  int slot;
  // Of values[.][0].
  uint32_t column;
  // If not, some elements may lie past the end of the row, and hold the padding.
  bool isFull;
  W values[Inputs][N];
};

template <class AnyChunk>
constexpr int kLengthOf = std::decay_t<AnyChunk>::kLength;

// Calls read(elements) on an array of T or of its wide type, or fills `values` with `absent` if there is no array.
template <class T, int N, class Read>
WS_DEVICE void readOrFill(const Dense& array, Wide<T> absent, Wide<T> (&values)[N], Read read) {
  if (!array) {
#pragma unroll
    for (auto& value : values) value = absent;
  } else if (kIsNarrowFloat<T> && array.dtype == dtypeOf<T>()) {
    read(array.as<T>());
  } else {
    read(array.as<Wide<T>>());
  }
}

}  // namespace warpstep::cuda
