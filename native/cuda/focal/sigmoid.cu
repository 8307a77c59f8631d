// One read of the logits and one write of the gradient. With 16-bit logits, instructions are as scarce as bandwidth, so
// the loop over elements knows nothing of labels. A block stages a tile in shared memory. A thread per row then solves
// the row's positive and leaves -∞ in its place, whose loss and gradient as a negative are 0.
#include "core/ops/focal.h"
#include "cuda/kernel/divider.cuh"
#include "cuda/kernel/staging.cuh"
#include "cuda/kernel/total.cuh"

namespace warpstep::cuda {
namespace {

constexpr int kTileBytes = 16384, kMostRows = 1024;
constexpr int kIgnoredRow = -2, kNoPositive = -1;

enum class Variant {
  // Every pack is aligned and within one row.
  Aligned,
  // A pack may be misaligned, or reach into a second row.
  Ragged,
  // That, with a loss or an upstream gradient for each element.
  PerElement,
};

template <class W>
struct alignas(16) RowNote {
  W negativeWeight, positiveLoss, positiveGrad;
  int positive;  // its place in the tile
};

struct Tiling {
  int packs, logitPacks, labelPacks, labelBytes;
  int64_t tiles;
  Divider<int64_t> far;
  Divider<int32_t> near;
};

struct Tile {
  int64_t first, firstRow;
  int size, firstColumn, rows;
};

// Returns the sum of the positives' losses.
template <bool Squared, class T, class W>
WS_DEVICE W solvePositives(const SigmoidFocal& op, const Tile& tile, const char* labels, T* x, RowNote<W>* notes, W gradFactor) {
  W sum = 0;
  for (int row = threadIdx.x; row < tile.rows; row += kBlock) {
    const int32_t label = op.checked(Integers::load<int64_t>(labels, op.labels.dtype, row), tile.firstRow + row, FaultKind::SigmoidLabel);
    const W weight = op.weightOf<W>(label);
    const int place = row * int(op.classes) - tile.firstColumn + label;
    RowNote<W> note{weight * op.oneMinusAlpha.as<W>(), 0, 0, label < 0 ? kIgnoredRow : kNoPositive};
    if (label >= 0 && label < int(op.classes) && place >= 0 && place < tile.size) {
      const auto [loss, grad] = op.solveElement<Squared>(tile.first + place, convert<W>(x[place]), true, weight, gradFactor);
      note = {note.negativeWeight, loss, grad, place};
      x[place] = convert<T>(-INFINITY);
      sum += loss;
    }
    notes[row] = note;
  }
  return sum;
}

// The `count` elements from `first` of the tile, of which those from `split` on are in the row of `two`.
template <bool Squared, Variant Kind, int N, class T, class W>
WS_DEVICE W solvePack(const SigmoidFocal& op, const Tile& tile, const T* x, int first, int count, int split,
                      const RowNote<W>& one, const RowNote<W>& two, W gradFactor) {
  constexpr bool kAligned = Kind == Variant::Aligned, kPerElement = Kind == Variant::PerElement;
  const auto pack = Pack<T, N>::template load<kAligned>(x + first, kAligned ? N : count);
  const auto noteOf = [&](int j) -> const RowNote<W>& { return kAligned || j < split ? one : two; };
  const auto counts = [&](int j) { return (kAligned || j < count) && noteOf(j).positive != kIgnoredRow; };
  W values[N], losses[N], grads[N], sum = 0;
#pragma unroll
  for (int j = 0; j < N; ++j) values[j] = convert<W>(pack[j]);
  if ((!kAligned && count < N) || one.positive == kIgnoredRow || two.positive == kIgnoredRow) {
#pragma unroll
    for (int j = 0; j < N; ++j) values[j] = counts(j) ? values[j] : W(-INFINITY);
    // Keeps this a branch, where selects would cost every pack.
    asm volatile("");
  }
#pragma unroll
  for (int j = 0; j < N; ++j) {
    const auto term = sigmoidFocalTerm<Squared>(values[j], op.gamma.as<W>());
    const W weight = kAligned || j < split ? one.negativeWeight : two.negativeWeight;
    losses[j] = weight * term.loss;
    sum += kAligned ? term.loss : losses[j];
    grads[j] = weight * gradFactor * term.slope;
    if (kPerElement && counts(j)) grads[j] *= op.upstreamAt<W>(tile.first + first + j);
  }

  // The positives are stored over the pack, by the same thread.
  const auto store = [&](auto* out, const W(&results)[N], auto resultOf) {
    using Out = std::remove_reference_t<decltype(*out)>;
    Pack<Out, N>::of(results).template store<kAligned>(out + first, kAligned ? N : count);
    if (unsigned(one.positive - first) < unsigned(count)) out[one.positive] = convert<Out>(resultOf(one));
    if (!kAligned && unsigned(two.positive - first) < unsigned(count)) out[two.positive] = convert<Out>(resultOf(two));
  };
  if (kPerElement && !op.reduced) store(op.loss.as<W>() + tile.first, losses, [](const auto& note) { return note.positiveLoss; });
  if (op.grad) store(op.grad.as<T>() + tile.first, grads, [](const auto& note) { return note.positiveGrad; });
  return kAligned ? one.negativeWeight * sum : sum;
}

template <class T, int N, bool Squared, Variant Kind>
__global__ void __launch_bounds__(kBlock, sizeof(T) == 8 ? 2 : 5) sigmoidFocal(SigmoidFocal op, Window<N> window, Tiling tiling, GridTotal total) {
  using W = Wide<T>;
  constexpr bool kAligned = Kind == Variant::Aligned;
  auto* notes = reinterpret_cast<RowNote<W>*>(dynamicShared() + tiling.logitPacks + tiling.labelPacks);
  const W gradFactor = op.gradFactor<W>();
  W sum = 0;
  for (int64_t index = blockIdx.x; index < tiling.tiles; index += gridDim.x) {
    const int64_t start = index * tiling.packs * N - window.lead, first = std::max<int64_t>(start, 0);
    const int size = int(std::min(start + tiling.packs * N, window.size) - first);
    const auto [firstRow, firstColumn] = tiling.far(first);
    const Tile tile{first, firstRow, size, int(firstColumn), tiling.near(int(firstColumn) + size - 1).quotient + 1};
    T* x = reinterpret_cast<T*>(startStaging(dynamicShared(), op.logits.as<T>() + first, size * sizeof(T), threadIdx.x, kBlock));
    const char* labels = startStaging(dynamicShared() + tiling.logitPacks, op.labels.as<char>() + firstRow * tiling.labelBytes,
                                      tile.rows * tiling.labelBytes, threadIdx.x, kBlock);
    finishStaging();
    __syncthreads();
    W tileSum = solvePositives<Squared>(op, tile, labels, x, notes, gradFactor);
    __syncthreads();

#pragma unroll 1
    for (int at = threadIdx.x * N + int(start - first); at < size; at += kBlock * N) {
      const int from = kAligned ? at : max(at, 0), count = kAligned ? N : min(at + N, size) - from;
      const auto [row, column] = tiling.near(tile.firstColumn + from);
      const int split = tiling.near.divisor - column;
      const RowNote<W> one = notes[row], two = kAligned ? one : notes[row + (split < count)];
      tileSum += solvePack<Squared, Kind, N>(op, tile, x, from, count, split, one, two, gradFactor);
    }
    sum += tileSum;
    __syncthreads();  // before the next tile is staged over this one
  }
  if (op.reduced) total.add(op, sum);
}

// Packs shrink until none can span three rows.
template <class T, int N>
void launchSigmoid(Stream& stream, const SigmoidFocal& op) {
  if constexpr (N > 2) {
    if (op.classes + 1 < N) return launchSigmoid<T, N / 2>(stream, op);
  }
  using Note = RowNote<Wide<T>>;
  const Window<N> window(op.grad ? op.grad.as<T>() : op.reduced ? op.logits.as<T>() : nullptr, op.rows * op.classes);
  const int mostRows = kMostRows * 16 / sizeof(Note), labelBytes = sizeOf(op.labels.dtype);
  const int packs = int(std::min<int64_t>(tune("T_SIG_TILE", kTileBytes) / sizeof(T), mostRows * op.classes) / (kBlock * N)) * kBlock;
  const int rows = int((packs * N - 1) / op.classes) + 2;
  const Tiling tiling{packs, stagedPacks(packs * N * sizeof(T)), stagedPacks(rows * labelBytes), labelBytes, divideUp(window.packs(), packs),
                      Divider<int64_t>(op.classes), Divider<int32_t>(op.classes)};
  const int sharedBytes = (tiling.logitPacks + tiling.labelPacks) * kPackBytes + rows * sizeof(Note);
  const bool aligned = op.classes % N == 0 && window.isWhole() && isAligned(op.logits.data, N * sizeof(T));
  const GridTotal total(stream, cappedBlocks(stream, tiling.tiles, tune("T_SIG_CAP", 40)));
  dispatchFlag(op.gamma.wide == 2, [&](auto squared) {
    constexpr bool kSquared = decltype(squared)::value;
    const auto kernel = !op.reduced || op.upstream ? sigmoidFocal<T, N, kSquared, Variant::PerElement>
                        : aligned                  ? sigmoidFocal<T, N, kSquared, Variant::Aligned>
                                                   : sigmoidFocal<T, N, kSquared, Variant::Ragged>;
    launch(stream, kernel, {total.blocks, kBlock, sharedBytes}, op, window, tiling, total);
  });
  if (op.reduced) total.finish(stream, static_cast<const FocalProblem&>(op));
}

}  // namespace
}  // namespace warpstep::cuda

void warpstep::SigmoidFocal::runOnCuda(cuda::Stream& stream) const {
  dispatch(Floats{}, logits.dtype, [&](auto tag) { cuda::launchSigmoid<WS_TYPE(tag), cuda::kPackLength<WS_TYPE(tag)>>(stream, *this); });
}
