// Tiles of rows whose classes are neighbours, cut with no regard to where rows begin. So every tile but the first and
// last is whole lines, and as many packs for each thread. Gaps between rows are staged too.
#pragma once

#include "cuda/kernel/divider.cuh"
#include "cuda/losses/sigmoid/tile.cuh"

namespace warpstep::cuda::sigmoid {

struct FlatTiling {
  // Tile i starts at element i × length - lead, or at 0.
  int length, lead;
  int64_t size, tiles;
  // Both divide by the distance between rows: an index in the tensor, and one from the start of a tile's first row.
  Divider<int64_t> rowOfIndex;
  Divider<int32_t> rowOfPlace;
  // The most that a tile has.
  int packs, rows;

  // Gaps must be small, since they cost as much as logits, and cannot be written.
  static bool suits(const SigmoidFocal& op) {
    const int64_t mostGap = op.grad ? 0 : op.classes / 32;
    return op.inner == 1 && op.logitGap <= mostGap && op.gradGap <= mostGap;
  }

  // A row costs `noteBytes` of shared memory besides its logits.
  FlatTiling(const Stream& stream, const SigmoidFocal& op, int noteBytes, int mostBytes) {
    const int elementBytes = sizeOf(op.logits.dtype), packLength = kPackBytes / elementBytes,
              round = kThreads * packLength;
    const int64_t stride = op.classes + op.logitGap, rowBytes = stride * elementBytes + noteBytes;
    const int64_t fitting =
        std::min(tileBytesFor(stream, op.rows * rowBytes, mostBytes) * stride / rowBytes, (kMostRows - 2) * stride);
    // Rows of one or two classes may not leave room for a pack for each thread.
    const int unit = fitting < round ? kPacksPerLine * packLength : round;
    length = int(fitting - fitting % unit);
    lead = int(reinterpret_cast<uintptr_t>(op.logits.data) % (kPacksPerLine * kPackBytes)) / elementBytes;
    size = op.rows * stride - op.logitGap;
    tiles = op.rows == 0 ? 0 : divideUp(lead + size, length);
    rowOfIndex = Divider<int64_t>(stride);
    rowOfPlace = Divider<int32_t>(stride);
    packs = length / packLength;
    rows = int((length - 1) / stride) + 2;
  }
};

template <class T>
struct FlatTile {
  using Element = T;
  using Tiling = FlatTiling;
  static constexpr int N = kPackLength<T>, runs = 1;

  const SigmoidFocal& op;
  const FlatTiling& tiling;
  int64_t firstIndex, firstRow;
  int rows, length, pitch, lead;
  // The slot that the first row's first class would have.
  int origin;

  WS_DEVICE FlatTile(const SigmoidFocal& op, const FlatTiling& tiling, unsigned index) : op(op), tiling(tiling) {
    const int64_t wanted = int64_t(uint64_t(index) * unsigned(tiling.length)) - tiling.lead;
    firstIndex = index == 0 ? 0 : wanted;
    length = int(std::min(wanted + tiling.length, tiling.size) - firstIndex);
    lead = index == 0 ? tiling.lead & (N - 1) : 0;
    pitch = unsigned(lead + length + N - 1) / N;
    const auto [row, column] = tiling.rowOfIndex(firstIndex);
    firstRow = row;
    origin = lead - int(column);
    rows = tiling.rowOfPlace(int(column) + length - 1).quotient + 1;
  }

  WS_DEVICE T* start(Dense array, int64_t /*gap*/) const { return array.as<T>() + firstIndex; }
  WS_DEVICE static int64_t runStride(int64_t /*gap*/) { return 0; }
  WS_DEVICE int leadOf(int /*run*/) const { return lead; }

  // In unsigned numbers, since it may be asked about any label, and about rows past the last.
  WS_DEVICE int slotOf(int row, int label) const { return origin + unsigned(row) * tiling.rowOfPlace.divisor + label; }
  WS_DEVICE bool holds(int row, int label) const {
    return (unsigned(label) < unsigned(op.classes)) & (unsigned(slotOf(row, label)) - lead < unsigned(length));
  }
  WS_DEVICE ClassRange classesOf(int row) const {
    const int before = lead - slotOf(row, 0);
    return {max(before, 0), min(before + length, int(op.classes))};
  }
  WS_DEVICE bool hasLongRows() const { return int(op.classes) >= kLongRow; }
  WS_DEVICE static int evenClassStep() { return 1; }

  // Sets every slot that holds no logit.
  WS_DEVICE void fillUnused(T value) const {
    fillMargins(*this, value);
    if (op.logitGap == 0) return;
#pragma unroll 1
    for (int row = threadIdx.x / kWarp; row < rows; row += kThreads / kWarp) {
      const int end = min(slotOf(row + 1, 0), lead + length);
#pragma unroll 1
      for (int slot = max(slotOf(row, int(op.classes)), lead) + threadIdx.x % kWarp; slot < end; slot += kWarp)
        slots<T>()[slot] = value;
    }
  }
};

}  // namespace warpstep::cuda::sigmoid
