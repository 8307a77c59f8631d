// The elementwise kernel's order of elements when an input is contiguous along another dim than the output, as NCHW is
// beside channels-last.
//
// That dim numbers the rows of a matrix, and all the others, in the output's order, number its columns. A block takes a
// tile of 4 K columns, where K is a thread's number of elements, with four threads for each row. To compute, a thread
// takes K rows of one column, so a warp moves runs of the output. To read a transposed input it takes K columns of one
// row, so a warp reads runs of that input, and the block then swaps the values through shared memory.
#pragma once

#include "cuda/elementwise/addressing.cuh"
#include "cuda/kernel/staging.cuh"

namespace warpstep::cuda {

constexpr int kThreadsPerTileRow = 4, kTallestTile = 80;
// With a shorter side, most of a tile's threads would idle. `readable` in lib/ops/general/formula.ts knows this too.
constexpr int kShortestTiledSide = 24;

// The dim along which an input is contiguous although the output is not, or 0 if tiles do not pay.
inline int tileRowDim(const Elementwise::Loops& loops) {
  if (loops.strides[0][0] != 1 || loops.shape[0] < kShortestTiledSide) return 0;
  for (const auto& strides : loops.strides) {
    for (int dim = 1; strides[0] > 1 && dim < loops.rank; ++dim) {
      if (strides[dim] == 1 && loops.shape[dim] >= kShortestTiledSide) return dim;
    }
  }
  return 0;
}

template <class W, int K>
struct Tiling {
  static constexpr int kWidth = kThreadsPerTileRow * K;
  // An odd number of packs, so that the rows that a warp writes together spread over the banks.
  static constexpr int kPitch = kWidth + kPackLength<W>;

  // No rows stands for no tiling.
  int rows = 0, columns = 0;
  Divider<int32_t> height;
  // Blocks go along the side with fewer tiles first, so that tiles which share a sector meet it in L2.
  bool goesDownFirst = false;
  Divider<int32_t> tilesInTurn;

  Tiling() = default;
  Tiling(const Elementwise::Loops& loops, int rowDim)
      : rows(int(loops.shape[rowDim])), columns(int(loops.size / rows)) {
    // The height that wastes the fewest rows, where a few percent do not count against the usual one.
    int best = 32;
    for (int other = 48; other <= kTallestTile; other += 16) {
      if (roundUp(rows, other) < roundUp(rows, best) - rows / 16) best = other;
    }
    height = Divider<int32_t>(best);
    goesDownFirst = tilesDown() <= tilesAcross();
    tilesInTurn = Divider<int32_t>(goesDownFirst ? tilesDown() : tilesAcross());
  }

  int64_t tilesDown() const { return divideUp(rows, height.divisor); }
  int64_t tilesAcross() const { return divideUp(columns, kWidth); }
  Grid grid() const {
    return {tilesDown() * tilesAcross(), kThreadsPerTileRow * height.divisor, height.divisor * kPitch * int(sizeof(W))};
  }

  struct Cell {
    int row, column;
  };

  // Where the block's tile starts.
  WS_DEVICE Cell corner() const {
    const auto [slow, fast] = tilesInTurn(blockIdx.x);
    return {(goesDownFirst ? fast : slow) * height.divisor, (goesDownFirst ? slow : fast) * kWidth};
  }

  // The offsets of the thread's elements. Those past an edge stand for the last, so that loads need no test.
  WS_DEVICE void locate(const Addressing& view, bool transposed, Cell corner, uint32_t (&offsets)[K]) const {
    const Cell inTile = transposed ? firstToRead() : firstToCompute();
    const int row = min(corner.row + inTile.row, rows - 1), column = min(corner.column + inTile.column, columns - 1);
    if (transposed && view.termCount > 0) {
      view.locate(offsets, [&](int i) { return min(column + i, columns - 1); });
#pragma unroll
      for (uint32_t& offset : offsets) offset += row;
      return;
    }
    // The elements are evenly spaced, so each offset takes one instruction.
    uint32_t top[1];
    view.locate(top, [&](int) { return column; });
    offsets[0] = top[0] + row * view.rowStride;
    const uint32_t step = transposed ? view.stride : view.rowStride;
    const uint32_t last = offsets[0] + step * (transposed ? columns - 1 - column : rows - 1 - row);
#pragma unroll
    for (int i = 1; i < K; ++i) offsets[i] = min(offsets[i - 1] + step, last);
  }

  // How many of the elements that the thread computes exist. It may be negative, or over K.
  WS_DEVICE int count(Cell corner) const {
    const Cell inTile = firstToCompute();
    return corner.column + inTile.column < columns ? rows - corner.row - inTile.row : 0;
  }

  // Trades the values that the thread read of a transposed input for those that it computes with. The whole block calls
  // it.
  WS_DEVICE void transpose(W (&values)[K][1]) const {
    W* tile = reinterpret_cast<W*>(dynamicShared());
    const Cell read = firstToRead(), wanted = firstToCompute();
#pragma unroll
    for (int i = 0; i < K; i += kPackLength<W>) {
      W run[kPackLength<W>];
#pragma unroll
      for (int j = 0; j < kPackLength<W>; ++j) run[j] = values[i + j][0];
      Pack<W>::of(run).storeShared(tile + read.row * kPitch + read.column + i);
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < K; ++i) values[i][0] = tile[(wanted.row + i) * kPitch + wanted.column];
    __syncthreads();  // another input may need the tile
  }

 private:
  WS_DEVICE Cell firstToCompute() const { return {int(threadIdx.x / kWidth * K), int(threadIdx.x % kWidth)}; }
  WS_DEVICE Cell firstToRead() const {
    const auto [group, row] = height(threadIdx.x);
    return {row, group * K};
  }
};

}  // namespace warpstep::cuda
