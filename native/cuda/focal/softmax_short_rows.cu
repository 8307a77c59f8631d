// Rows that a warp can hold in registers. Each warp streams tiles of whole rows through its own shared memory, so global
// accesses are full packs whatever the number of classes, and fetches the next tile while it works on this one.
#include <cuda_pipeline.h>

#include "cuda/focal/softmax.h"
#include "cuda/kernel/pack.cuh"
#include "cuda/kernel/total.cuh"

namespace warpstep::cuda {
namespace {

constexpr int kWarps = 4;
// A lane's elements are handled in steps of this many, up to the end of the row.
constexpr int kStep = 4;
template <class T>
constexpr int kPerLane = sizeof(T) == 8 ? 16 : 32;
// With room for a tile that starts within a pack.
template <class T>
constexpr int kTilePacks = kWarp * kPerLane<T> / kPackLength<T> + 1;

// How many elements apart two accesses meet in one bank of shared memory.
template <class T>
constexpr int kBankCycle = 128 / sizeof(T);

struct Tiling {
  int lanesPerRow, rowsAtOnce, tileRows, perLane;
  int64_t tiles;
  // How many columns later each row starts than the one before, which keeps rows off one another's banks.
  int stagger;
};

// Copies the aligned packs that cover the elements.
template <class T>
WS_DEVICE void fetchTile(uint4* tile, const T* from, int size, int lane) {
  const Window<kPackLength<T>, int> window(from, size);
  const auto* packs = reinterpret_cast<const uint4*>(from - window.lead);
  for (int pack = lane; pack < window.packs(); pack += kWarp) __pipeline_memcpy_async(tile + pack, packs + pack, kPackBytes);
  __pipeline_commit();
}

template <class T>
WS_DEVICE void storeTile(T* to, const T* tile, int size, int lane) {
  const Window<kPackLength<T>, int> window(to, size);
  dispatchOnDevice(window.isWhole() && isAligned(tile), [&](auto whole) {
    constexpr bool kWhole = decltype(whole)::value;
    for (int pack = lane; pack < window.packs(); pack += kWarp) {
      const auto span = window.template span<kWhole>(pack);
      Pack<T>::template load<kWhole>(tile + span.first, span.count).template store<kWhole>(to + span.first, span.count);
    }
  });
}

// What one lane has of every row: `count` columns from `first`, `lanesPerRow` apart and wrapping around.
struct Share {
  unsigned first, classes;
  int count;
};

// Turns a row of shared memory into its gradient and returns its loss. The whole warp calls it; a group of lanes with
// no row passes an empty share.
template <class T, class W = Wide<T>>
WS_DEVICE W processRow(const SoftmaxFocal& op, const Tiling& tiling, Share share, bool leads, T* x, int64_t row, int32_t label, W gradFactor) {
  const auto forEachOwn = [&](auto visit) {
    unsigned column = share.first;
#pragma unroll
    for (int k = 0; k < kPerLane<T>; ++k) {
      if (k % kStep == 0 && k >= tiling.perLane) break;
      visit(k, column);
      column += tiling.lanesPerRow;
      column = min(column, column - share.classes);
    }
  };

  // Hiding the label's logit keeps a test for it out of the loops.
  const W labelValue = label >= 0 ? convert<W>(x[label]) : W(0);
  __syncwarp();
  if (label >= 0 && leads) x[label] = convert<T>(-INFINITY);
  __syncwarp();

  W values[kPerLane<T>], max = labelValue, others = 0;
  forEachOwn([&](int k, unsigned column) {
    values[k] = k < share.count ? convert<W>(x[column]) : W(-INFINITY);
    max = fmax(max, values[k]);
  });
  if (!op.givenProbabilities) {
    max = reduceLanes(max, tiling.lanesPerRow, Maximum{});
    forEachOwn([&](int k, unsigned) { others += values[k] = fast::exp(values[k] - max); });
    others = reduceLanes(others, tiling.lanesPerRow);
  }
  const auto solved = label >= 0 ? op.solveRow<W>(row, label, labelValue, max, others, gradFactor) : SoftmaxRow<W>{};
  if (!op.grad) return solved.loss;

  if (label < 0) forEachOwn([&](int k, unsigned) { values[k] = 0; });
  forEachOwn([&](int k, unsigned column) {
    if (k < share.count) x[column] = convert<T>(solved.other * values[k]);
  });
  __syncwarp();
  if (label >= 0 && leads) x[label] = convert<T>(solved.label);
  return solved.loss;
}

template <class T>
__global__ void __launch_bounds__(kWarps* kWarp) softmaxFocalShortRows(SoftmaxFocal op, Tiling tiling, GridTotal total) {
  using W = Wide<T>;
  __shared__ uint4 buffers[kWarps][2][kTilePacks<T>];
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, classes = int(op.classes);
  const int group = lane / tiling.lanesPerRow, member = lane % tiling.lanesPerRow;
  const Share share{unsigned(member + group * tiling.stagger % kBankCycle<T>) % classes, unsigned(classes),
                    (classes - member + tiling.lanesPerRow - 1) / tiling.lanesPerRow};
  const W gradFactor = op.gradFactor<W>();
  const int64_t tileStride = int64_t(gridDim.x) * kWarps;
  const auto rowsIn = [&](int64_t tile) { return tile < tiling.tiles ? int(std::min<int64_t>(tiling.tileRows, op.rows - tile * tiling.tileRows)) : 0; };
  const auto logitsOf = [&](int64_t tile) { return op.logits.as<T>() + tile * tiling.tileRows * classes; };
  const auto labelAt = [&](int64_t row) { return row < op.rows ? op.rawLabel(row) : -1; };

  int64_t tile = int64_t(blockIdx.x) * kWarps + warp;
  fetchTile(buffers[warp][0], logitsOf(tile), rowsIn(tile) * classes, lane);
  int64_t nextLabel = labelAt(tile * tiling.tileRows + group);
  double sum = 0;
  for (int side = 0; tile < tiling.tiles; tile += tileStride, side ^= 1) {
    fetchTile(buffers[warp][side ^ 1], logitsOf(tile + tileStride), rowsIn(tile + tileStride) * classes, lane);
    __pipeline_wait_prior(1);
    __syncwarp();
    const int rows = rowsIn(tile);
    T* x = reinterpret_cast<T*>(buffers[warp][side]) + Window<kPackLength<T>, int>(logitsOf(tile), 0).lead;
    W tileSum = 0;
    for (int first = 0; first < rows; first += tiling.rowsAtOnce) {
      const int64_t row = tile * tiling.tileRows + first + group;
      const bool exists = first + group < rows, leads = exists && member == 0;
      const int32_t label = op.checked(nextLabel, row, FaultKind::SoftmaxLabel);
      nextLabel = labelAt(first + tiling.rowsAtOnce < rows ? row + tiling.rowsAtOnce : (tile + tileStride) * tiling.tileRows + group);
      const W loss = processRow(op, tiling, {share.first, share.classes, exists ? share.count : 0}, leads, x + (first + group) * classes,
                                row, label, gradFactor);
      if (leads && !op.reduced) op.loss.as<W>()[row] = loss;
      tileSum += leads ? loss : W(0);
    }
    sum += tileSum;
    __syncwarp();
    if (op.grad) storeTile(op.grad.as<T>() + tile * tiling.tileRows * classes, x, rows * classes, lane);
    __syncwarp();  // before the tile after next is fetched over this one
  }
  if (op.reduced) total.add(op, sum);
}

template <class T>
bool launchShortRows(Stream& stream, const SoftmaxFocal& op) {
  constexpr int kCapacity = kWarp * kPerLane<T>;
  if (op.classes > std::min(kCapacity, tune("T_SHORT_MAX", 1024))) return false;
  const int classes = int(op.classes), lanesPerRow = powerOfTwoAtLeast(divideUp(classes, kPerLane<T>), 1, kWarp);
  const int rowsAtOnce = kWarp / lanesPerRow;
  // A small problem is spread over the warps of one block rather than packed into one tile.
  const int64_t rounds = std::clamp<int64_t>(divideUp(op.rows, rowsAtOnce * kWarps), 1, kCapacity / (rowsAtOnce * classes));
  const int tileRows = int(rounds) * rowsAtOnce;
  // Ideally each row starts `lanesPerRow` elements, or a word, after the one before, modulo the banks.
  const int spacing = std::max<int>(lanesPerRow, 4 / sizeof(T));
  const int stagger = classes % 2 && lanesPerRow == 1 ? 0 : (spacing - classes % kBankCycle<T> + kBankCycle<T>) % kBankCycle<T>;
  const Tiling tiling{lanesPerRow, rowsAtOnce, tileRows, int(divideUp(classes, lanesPerRow)), divideUp(op.rows, tileRows), stagger};
  const GridTotal total(stream, cappedBlocks(stream, divideUp(tiling.tiles, kWarps), tune("T_SHORT_CAP", 32)));
  launch(stream, softmaxFocalShortRows<T>, {total.blocks, kWarps * kWarp}, op, tiling, total);
  if (op.reduced) total.finish(stream, static_cast<const FocalProblem&>(op));
  return true;
}

}  // namespace

bool softmaxFocalByWarps(Stream& stream, const SoftmaxFocal& op) {
  bool launched = false;
  dispatch(Floats{}, op.logits.dtype, [&](auto tag) { launched = launchShortRows<WS_TYPE(tag)>(stream, op); });
  return launched;
}

}  // namespace warpstep::cuda
