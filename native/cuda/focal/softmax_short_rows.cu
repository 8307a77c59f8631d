// Rows that a warp can hold in registers. Each warp stages a tile of whole rows in shared memory, so that global
// accesses are full packs whatever the number of classes. A group of lanes then takes a row, each lane a run of it.
#include <numeric>

#include "cuda/focal/softmax.h"
#include "cuda/kernel/staging.cuh"
#include "cuda/kernel/total.cuh"

namespace warpstep::cuda {
namespace {

constexpr int kWarps = 4, kTileBytes = 4096, kMostRows = 256;

struct Tiling {
  int groupShift, tileRows, logitPacks, labelPacks, labelBytes;
  int64_t tiles;
};

// Turns a row of shared memory into its gradient and returns its loss. This lane has the `count` elements at `run`. The
// whole warp calls it; lanes with no row pass no elements and no label.
template <int Run, class T, class W>
WS_DEVICE W solveRow(const SoftmaxFocal& op, int lanes, bool leads, T* x, T* run, int count, int64_t row, int32_t label, W gradFactor) {
  // Hiding the label's logit keeps a test for it out of the loops.
  const W labelValue = label >= 0 ? convert<W>(x[label]) : W(0);
  __syncwarp();
  if (label >= 0 && leads) x[label] = convert<T>(-INFINITY);
  __syncwarp();

  // An ignored row is read as masked, so that whatever it holds gives a gradient of 0.
  const int readable = label >= 0 ? count : 0;
  W values[Run], largest = labelValue, others = 0;
#pragma unroll
  for (int k = 0; k < Run; ++k) {
    values[k] = k < readable ? convert<W>(run[k]) : W(-INFINITY);
    largest = fmax(largest, values[k]);
  }
  if (op.givenProbabilities) {
#pragma unroll
    for (W& value : values) value = label >= 0 ? value : W(0);
  } else {
    largest = reduceLanes(largest, lanes, Maximum{});
#pragma unroll
    for (W& value : values) others += value = fast::exp(value - largest);
    others = reduceLanes(others, lanes);
  }
  const auto solved = label >= 0 ? op.solveRow<W>(row, label, labelValue, largest, others, gradFactor) : SoftmaxRow<W>{};
#pragma unroll
  for (int k = 0; k < Run; ++k) {
    if (k < count) run[k] = convert<T>(solved.other * values[k]);
  }
  __syncwarp();
  if (label >= 0 && leads) x[label] = convert<T>(solved.label);
  return solved.loss;
}

template <class T>
WS_DEVICE void storeTile(T* to, const T* tile, int size, int lane) {
  constexpr int N = kPackLength<T>;
  // The few elements around the aligned packs go a lane each.
  const int head = min(size, (N - Window<N, int>(to, size).lead) % N), end = head + (size - head) / N * N;
  const int single = lane < head ? lane : end + lane - head;
  if (single < size) to[single] = tile[single];
  dispatchOnDevice(isAligned(tile + head), [&](auto inPhase) {
#pragma unroll 2
    for (int at = head + lane * N; at < end; at += kWarp * N) Pack<T>::template load<decltype(inPhase)::value>(tile + at).store(to + at);
  });
}

template <class T, int Run>
__global__ void __launch_bounds__(kWarps* kWarp, sizeof(T) == 8 ? 2 : Run > 19 ? 7 : Run > 7 ? 8 : 10) softmaxFocalShortRows(SoftmaxFocal op, Tiling tiling, GridTotal total) {
  using W = Wide<T>;
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, classes = int(op.classes);
  const int lanes = 1 << tiling.groupShift, group = lane >> tiling.groupShift, runStart = (lane & (lanes - 1)) * Run;
  uint4* staged = dynamicShared() + warp * (tiling.logitPacks + tiling.labelPacks);
  const W gradFactor = op.gradFactor<W>();
  W sum = 0;
  for (int64_t tile = int64_t(blockIdx.x) * kWarps + warp; tile < tiling.tiles; tile += int64_t(gridDim.x) * kWarps) {
    const int64_t firstRow = tile * tiling.tileRows;
    const int rows = int(std::min<int64_t>(tiling.tileRows, op.rows - firstRow));
    T* x = reinterpret_cast<T*>(startStaging(staged, op.logits.as<T>() + firstRow * classes, rows * classes * sizeof(T), lane, kWarp));
    const char* labels = startStaging(staged + tiling.logitPacks, op.labels.as<char>() + firstRow * tiling.labelBytes, rows * tiling.labelBytes, lane, kWarp);
    finishStaging();
    __syncwarp();
    W tileSum = 0;
#pragma unroll 1
    for (int row = group; row - group < rows; row += kWarp >> tiling.groupShift) {
      const bool exists = row < rows, leads = exists && runStart == 0;
      const int32_t label = exists ? op.checked(Integers::load<int64_t>(labels, op.labels.dtype, row), firstRow + row, FaultKind::SoftmaxLabel) : -1;
      T* own = x + row * classes;
      const W loss = solveRow<Run>(op, lanes, leads, own, own + runStart, exists ? classes - runStart : 0, firstRow + row, label, gradFactor);
      if (leads && !op.reduced) op.loss.as<W>()[firstRow + row] = loss;
      if (leads) tileSum += loss;
    }
    sum += tileSum;
    __syncwarp();
    if (op.grad) storeTile(op.grad.as<T>() + firstRow * classes, x, rows * classes, lane);
    __syncwarp();  // before the next tile is staged over this one
  }
  if (op.reduced) total.add(op, sum);
}

template <class T, int Run>
void launchShortRows(Stream& stream, const SoftmaxFocal& op, int groupShift) {
  const int rowBytes = int(op.classes * sizeof(T)), rowsAtOnce = kWarp >> groupShift, labelBytes = sizeOf(op.labels.dtype);
  const int mostRounds = std::max(1, std::min(tune("T_SHORT_TILE", kTileBytes) / rowBytes, kMostRows) / rowsAtOnce);
  // A small problem is spread over the warps of one block rather than packed into one tile.
  const int tileRows = rowsAtOnce * int(std::clamp<int64_t>(divideUp(op.rows, rowsAtOnce * kWarps), 1, mostRounds));
  const Tiling tiling{groupShift, tileRows, stagedPacks(tileRows * rowBytes), stagedPacks(tileRows * labelBytes), labelBytes, divideUp(op.rows, tileRows)};
  const GridTotal total(stream, cappedBlocks(stream, divideUp(tiling.tiles, kWarps), tune("T_SHORT_CAP", 64)));
  launch(stream, softmaxFocalShortRows<T, Run>, {total.blocks, kWarps * kWarp, kWarps * (tiling.logitPacks + tiling.labelPacks) * kPackBytes}, op, tiling, total);
  if (op.reduced) total.finish(stream, static_cast<const FocalProblem&>(op));
}

// Odd lengths keep the lanes of a group on different banks.
template <class T, int... Runs>
bool launchWithShortestRun(Stream& stream, const SoftmaxFocal& op) {
  constexpr int kLongestRun = std::max({Runs...});
  if (op.classes > std::min(kWarp * kLongestRun, tune("T_SHORT_MAX", 2000))) return false;
  // Rows whose length is a multiple of many words start on few banks, so fewer of them are taken at once.
  const int sharedStarts = int(std::gcd<int64_t>(op.classes * sizeof(T), 128) / 4);
  int groupShift = 0;
  while (op.classes > kLongestRun << groupShift || sharedStarts > tune("T_SHORT_CONFLICT", 4) << groupShift) ++groupShift;
  return ((op.classes <= Runs << groupShift && (launchShortRows<T, Runs>(stream, op, groupShift), true)) || ...);
}

}  // namespace

bool softmaxFocalByWarps(Stream& stream, const SoftmaxFocal& op) {
  bool launched = false;
  dispatch(Floats{}, op.logits.dtype, [&](auto tag) {
    using T = WS_TYPE(tag);
    if constexpr (sizeof(T) == 8) launched = launchWithShortestRun<T, 5, 17>(stream, op);
    else launched = launchWithShortestRun<T, 2, 3, 5, 7, 11, 17, 19, 25, 33>(stream, op);
  });
  return launched;
}

}  // namespace warpstep::cuda
