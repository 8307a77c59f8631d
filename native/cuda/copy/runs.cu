// Concat, and copies of odd rows into a contiguous array, as sources for the kernels of runs.cuh.
#include "cuda/copy/runs.cuh"

#include "cuda/copy/layouts.h"
#include "cuda/kernel/strided.cuh"

namespace warpstep::cuda {
namespace {

// Each row of the result is one run from each part.
struct Parts {
  static constexpr bool kIsReadAgain = false;
  static constexpr int64_t kMostRowBytes = 1 << 29;
  Divider<int64_t> wideRowBytes;
  Divider<int32_t> rowBytes, count;
  struct Part {
    // Where column 0 of the result's row 0 would be in this part, and the column that follows its last. All in bytes.
    const char* origin;
    int64_t rowStride;
    int end;
  } parts[Concat::kMostParts];

  struct Tile {
    const Parts& source;
    int64_t firstRow;
    int firstColumn, runs;

    WS_DEVICE int endOf(int run) const {
      const auto [row, part] = source.count(run);
      return row * source.rowBytes.divisor - firstColumn + source.parts[part].end;
    }

    WS_DEVICE Stretch at(int offset) const {
      const auto [row, column] = source.rowBytes(firstColumn + offset);
      int index = column >= source.parts[0].end;
#pragma unroll 1
      for (int later = 2; later < source.count.divisor; ++later) index += column >= source.parts[later - 1].end;
      const Part& part = source.parts[index];
      return {part.origin + (firstRow + row) * part.rowStride + column, part.end - column, true};
    }
  };

  WS_DEVICE Tile tile(int64_t first, int bytes) const {
    const auto [row, column] = wideRowBytes(first);
    return {*this, row, int(column), (rowBytes(int(column) + bytes - 1).quotient + 1) * count.divisor};
  }
};

// One row that is this long is faster as a contiguous copy of each part.
constexpr int64_t kLongRowBytes = 32 << 20;

bool concatAtOnce(Stream& stream, const Concat& op) {
  const Strided& out = op.destination;
  const Layout<1> whole({&out});
  if (op.parts.size() < 2 || whole.rank > 1 || whole.strides[0][0] != 1 || !isAligned(out.data)) return false;
  const int64_t elementBytes = sizeOf(out.dtype), rowLength = out.shape[op.dim] * out.strides[op.dim];
  const int64_t rows = whole.size / rowLength, rowBytes = rowLength * elementBytes;
  if (rowBytes > (rows == 1 ? kLongRowBytes : Parts::kMostRowBytes)) return false;

  Parts source{Divider<int64_t>(rowBytes), Divider<int32_t>(rowBytes), Divider<int32_t>(op.parts.size())};
  Parts::Part* part = source.parts;
  int64_t start = 0;
  uint64_t grain = 0;
  bool suits = true;
  op.forEachCopy([&](const Copy& copy) {
    const Layout<2> layout({&copy.destination, &copy.source});
    // A layout leaves out a run of one element.
    const int64_t runLength = layout.size / rows, runBytes = runLength * elementBytes;
    const int rowDim = runLength > 1 ? 1 : 0;
    suits &= copy.movesBitsOnly() && layout.rank <= rowDim + 1 &&
             (runLength == 1 || (layout.shape[0] == runLength && layout.strides[kFrom][0] == 1));
    const int64_t rowStride = rows > 1 ? layout.strides[kFrom][rowDim] * elementBytes : 0;
    *part++ = {copy.source.as<char>() - start, rowStride, int(start + runBytes)};
    start += runBytes;
    grain |= reinterpret_cast<uintptr_t>(copy.source.data) | rowStride | runBytes;
  });
  if (suits) gatherRuns(stream, out.data, rows * rowBytes, source, rowBytes / source.count.divisor, grain);
  return suits;
}

struct LocateRows {
  static constexpr bool kIsReadAgain = false;
  Indexer<2, int64_t> rows;
  int elementBytes;

  template <class List>
  WS_DEVICE void operator()(int64_t firstRow, int count, List list) const {
#pragma unroll 1
    for (int row = threadIdx.x; row < count; row += kBlock) list(row, rows(firstRow + row).of[kFrom] * elementBytes);
  }
};

}  // namespace

bool copyOddRows(Stream& stream, const Copy& copy, const Layout<2>& layout) {
  const int elementBytes = sizeOf(copy.source.dtype);
  const int64_t rowBytes = layout.shape[0] * elementBytes;
  if (!copy.movesBitsOnly() || layout.strides[kFrom][0] != 1 || !canSplice(copy.destination.data, rowBytes))
    return false;
  const Layout<1> destination({&copy.destination});
  if (destination.rank > 1 || destination.strides[0][0] != 1) return false;
  spliceRuns(stream, copy.destination.data, layout.size * elementBytes,
             EqualRuns(copy.source.data, rowBytes, LocateRows{Indexer<2, int64_t>(batchOf(layout, 0)), elementBytes}));
  return true;
}

}  // namespace warpstep::cuda

void warpstep::Concat::runOnCuda(cuda::Stream& stream) const {
  if (!cuda::concatAtOnce(stream, *this)) forEachCopy([&](const Copy& copy) { copy.runOnCuda(stream); });
}
