// How the softmax kernels cut a row: into a piece for each block of a cluster, and each piece into packs.
#pragma once

#include "cuda/kernel/cluster.cuh"
#include "cuda/kernel/prefetch.cuh"
#include "cuda/kernel/staging.cuh"
#include "cuda/losses/kernels.h"

namespace warpstep::cuda {

// Several small pieces let a multiprocessor load one while it works on another, and keep a very long row on chip.
struct RowSplit {
  int pieces, length;

  // Aims at pieces of `pieceBytes`, or smaller ones if there are too few rows to occupy the GPU.
  RowSplit(const Stream& stream, const SoftmaxFocal& op, int bytesPerClass, int pieceBytes) {
    constexpr int kLeastPieceBytes = 16 * 1024, kClassesPerLine = 64;
    const int64_t bytes = op.classes * bytesPerClass;
    const int64_t toOccupy = stream.properties().multiprocessors / std::max<int64_t>(op.rows, 1);
    const int64_t wanted = std::max(divideUp(bytes, pieceBytes), std::min(toOccupy, bytes / (2 * kLeastPieceBytes)));
    pieces = powerOfTwoAtLeast(wanted, 1, mostClusterBlocks(stream));
    length = int(pieces == 1 ? op.classes : roundUp(divideUp(op.classes, pieces), kClassesPerLine));
  }

  // A cluster's number in the grid, and how many there are.
  WS_DEVICE int cluster() const { return blockIdx.x >> (__ffs(pieces) - 1); }
  WS_DEVICE int clusters() const { return gridDim.x >> (__ffs(pieces) - 1); }
  // This block's first class, and how many it has.
  WS_DEVICE int firstClass() const { return (blockIdx.x & (pieces - 1)) * length; }
  WS_DEVICE int ownClasses(const SoftmaxFocal& op) const { return min(length, int(op.classes) - firstClass()); }
  WS_DEVICE bool isFirst() const { return firstClass() == 0; }
};

// Elements cut into packs that are aligned in `array`. Those before the first pack and after the last are the edges.
template <class T>
struct PackCut {
  static constexpr int N = kPackLength<T>;
  int head, packs, edges;

  WS_DEVICE PackCut(const T* array, int length)
      : head(min(length, -Window<N, int>(array, 0).lead & (N - 1))),
        packs(unsigned(length - head) / N),
        edges(length - packs * N) {}

  WS_DEVICE int edgeColumn(int edge) const { return edge < head ? edge : edge + packs * N; }
  // -1 for a column that is in no pack.
  WS_DEVICE int packOf(int column) const {
    return unsigned(column - head) < unsigned(packs * N) ? int(unsigned(column - head) / N) : -1;
  }
};

// Whether each row of an array of the logits' dtype, with `gap` elements after it, is as far into a pack as theirs.
inline bool isInPhaseWithLogits(const SoftmaxFocal& op, Dense array, int64_t gap) {
  const int64_t distance = array.as<char>() - op.logits.as<char>(), drift = (gap - op.logitGap) * sizeOf(array.dtype);
  return distance % kPackBytes == 0 && drift % kPackBytes == 0;
}

// `Lanes` threads start to copy the aligned packs that cover the bytes, in whole cache lines. `to` and `from` are
// equally far into a pack.
template <int Lanes, int Unroll = 3>
WS_DEVICE void startCopying(void* to, const void* from, int bytes, int lane) {
  constexpr int kStep = Lanes * kPackBytes, kLineBytes = kPacksPerLine * kPackBytes;
#pragma unroll 1
  for (int at = lane * kPackBytes - int(reinterpret_cast<uintptr_t>(from) % kLineBytes); at < bytes;
       at += Unroll * kStep) {
#pragma unroll
    for (int i = 0; i < Unroll; ++i) {
      if (i == 0 ? at > -kPackBytes : i * kStep < bytes - at)
        __pipeline_memcpy_async(static_cast<char*>(to) + at + i * kStep,
                                static_cast<const char*>(from) + at + i * kStep, kPackBytes);
    }
  }
}

// Where `startCopying` puts the first byte of `from`, if its packs start at `packs`.
template <class T>
WS_DEVICE T* inPhaseWith(const T* from, uint4* packs) {
  return reinterpret_cast<T*>(reinterpret_cast<char*>(packs) + reinterpret_cast<uintptr_t>(from) % kPackBytes);
}

}  // namespace warpstep::cuda
