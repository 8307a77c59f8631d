// The frame of both losses' kernels for short rows. Each warp stages a tile of whole rows in shared memory, so that
// global accesses are full packs whatever the number of classes. A group of lanes then turns each row into its
// gradient.
#pragma once

#include "cuda/kernel/staging.cuh"
#include "cuda/kernel/total.cuh"
#include "cuda/losses/kernels.h"

namespace warpstep::cuda {

constexpr int kTileWarps = 4, kRowTileBytes = 4096;

struct RowTiling {
  int groupShift, tileRows, logitPacks, labelPacks, labelBytes;
  int64_t tiles;
  // Reduced, with no weights, upstream tensor or other option that costs each row a test.
  bool plain;
};

// What a lane knows of its row. Lanes past the last row come too, for the sake of shuffles.
template <class T>
struct StagedRow {
  T* x;
  int64_t index;
  int32_t label;  // -1 for a row that is ignored or does not exist
  bool exists;
  // This lane's number among the `lanes` that share the row.
  int member, lanes;
};

// Lanes, of which there are at least 8, store the aligned packs in turn, and one each of the few elements before and
// after them.
template <class T>
WS_DEVICE void storeTile(T* to, const T* tile, int size, int lane, int lanes = kWarp) {
  constexpr int N = kPackLength<T>;
  const int head = min(size, (N - Window<N, int>(to, size).lead) & (N - 1)), end = head + ((size - head) & ~(N - 1));
  if (lane < head) to[lane] = tile[lane];
  if (end + lane < size) to[end + lane] = tile[end + lane];
  dispatchOnDevice(isAligned(tile + head), [&](auto inPhase) {
#pragma unroll 1
    for (int at = head + (lane - packsIntoLine(to + head)) * N; at < end; at += lanes * N) {
      if (at >= head) Pack<T>::template load<decltype(inPhase)::value>(tile + at).store(to + at);
    }
  });
}

// The checked labels of N rows of a tile, from `row` on, or -1 if they do not exist. They lie in the tile even then.
template <int N>
WS_DEVICE void readLabels(const FocalProblem& op, const char* staged, int labelBytes, int row, int64_t firstRow,
                          bool exist, int32_t (&labels)[N]) {
  int64_t given[N];
  const auto read = [&](auto zero) {
#pragma unroll
    for (int j = 0; j < N; ++j) given[j] = reinterpret_cast<const decltype(zero)*>(staged)[row + j];
  };
  if (labelBytes == 8)
    read(int64_t{});
  else if (labelBytes == 4)
    read(int32_t{});
  else if (op.labels.values.dtype == DType::UInt8)
    read(uint8_t{});
  else if (labelBytes == 2)
    read(int16_t{});
  else
    read(int8_t{});
#pragma unroll
  for (int j = 0; j < N; ++j) labels[j] = op.checked(exist ? given[j] : -1, firstRow + row + j);
}

// A Solver has:
//   Op, Element        the op, and the type of its logits
//   kBlocksAtOnce      how many blocks a multiprocessor should hold, which bounds the registers
//   kOneLane           whether a row always has one lane to itself
//   kLightArithmetic   whether few blocks are enough to hide its arithmetic
//   solve<Plain>(op, row, gradFactor)
//                      turns the row into its gradient, and returns this lane's part of the loss times kSumScale. The
//                      whole warp calls it.
template <class Solver>
__global__ void __launch_bounds__(kTileWarps* kWarp, blocksAtOnce(Solver::kBlocksAtOnce, kTileWarps* kWarp))
    solveRowTiles(typename Solver::Op op, RowTiling tiling, GridTotal total) {
  using T = typename Solver::Element;
  using W = Wide<T>;
  awaitEarlierKernels();
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0), lane = threadIdx.x % kWarp,
            classes = int(op.classes);
  const int groupShift = Solver::kOneLane ? 0 : tiling.groupShift, lanes = 1 << groupShift;
  uint4* staged = dynamicShared() + warp * (tiling.logitPacks + tiling.labelPacks);
  const W gradFactor = op.template gradFactor<W>();
  W sum = 0;
  for (int64_t tile = int64_t(blockIdx.x) * kTileWarps + warp; tile < tiling.tiles;
       tile += int64_t(gridDim.x) * kTileWarps) {
    const int64_t firstRow = tile * tiling.tileRows;
    const int rows = int(std::min<int64_t>(tiling.tileRows, op.rows - firstRow));
    T* x = reinterpret_cast<T*>(
        startStaging(staged, op.logits.template as<T>() + firstRow * classes, rows * classes * sizeof(T), lane, kWarp));
    const char* labels =
        startStaging(staged + tiling.logitPacks, op.labels.values.template as<char>() + firstRow * tiling.labelBytes,
                     rows * tiling.labelBytes, lane, kWarp);
    finishStaging();
    __syncwarp();
    W tileSum = 0;
    // float64 is too slow for the tests to matter.
    dispatchOnDevice(sizeof(T) < 8 && tiling.plain, [&](auto plain) {
#pragma unroll 1
      for (int first = 0; first < rows; first += kWarp >> groupShift) {
        const int row = first + (lane >> groupShift);
        int32_t label[1];
        readLabels(op, labels, tiling.labelBytes, row, firstRow, row < rows, label);
        const StagedRow<T> staging{x + row * classes, firstRow + row, label[0], row < rows, lane & (lanes - 1), lanes};
        tileSum += Solver::template solve<decltype(plain)::value>(op, staging, gradFactor);
      }
    });
    sum += tileSum;
    __syncwarp();
    if (op.grad) storeTile(op.grad.template as<T>() + firstRow * classes, x, rows * classes, lane);
    __syncwarp();  // before the next tile is staged over this one
  }
  if (op.reduced) total.add(op, sum);
}

// Shared memory that leaves a multiprocessor only the blocks that it needs to keep the bus busy. More of them scatter
// the accesses, which costs bandwidth and pays only where there is much arithmetic to hide.
inline int sharedBytesForFewBlocks(const Stream& stream, int stagedBytesPerBlock) {
  constexpr int kEnoughStagedBytes = 80'000;  // tuned on an H200
  return int(stream.properties().sharedBytesPerBlock / (divideUp(kEnoughStagedBytes, stagedBytesPerBlock) + 1));
}

// 2^groupShift lanes share a row.
template <class Solver>
void launchRowTiles(Stream& stream, const typename Solver::Op& op, int groupShift, bool plain) {
  constexpr int kLabelBytesPerTile = 2048, kBlocksPerMultiprocessor = 64;
  const int rowBytes = int(op.classes * sizeof(typename Solver::Element)), rowsAtOnce = kWarp >> groupShift,
            labelBytes = sizeOf(op.labels.values.dtype);
  const int mostRounds = std::max(1, std::min(kRowTileBytes / rowBytes, kLabelBytesPerTile / labelBytes) / rowsAtOnce);
  // Smaller tiles spread a small problem over more warps.
  const int64_t warps = int64_t(stream.properties().multiprocessors) * kTileWarps;
  const int tileRows = rowsAtOnce * int(std::clamp<int64_t>(op.rows / (rowsAtOnce * warps), 1, mostRounds));
  const RowTiling tiling{groupShift,
                         tileRows,
                         stagedPacks(tileRows * rowBytes),
                         stagedPacks(tileRows * labelBytes),
                         labelBytes,
                         divideUp(op.rows, tileRows),
                         plain && op.reduced && op.isUnweighted() && !op.upstream};
  const GridTotal total(stream, cappedBlocks(stream, divideUp(tiling.tiles, kTileWarps), kBlocksPerMultiprocessor));
  const int sharedBytes =
      std::max(kTileWarps * (tiling.logitPacks + tiling.labelPacks) * kPackBytes,
               Solver::kLightArithmetic ? sharedBytesForFewBlocks(stream, kTileWarps * tileRows * rowBytes) : 0);
  launch(stream, solveRowTiles<Solver>, {total.blocks, kTileWarps * kWarp, sharedBytes}, op, tiling, total);
  if (op.reduced) total.finish(stream, static_cast<const LossOutputs&>(op));
}

}  // namespace warpstep::cuda
