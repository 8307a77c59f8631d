// One read of the logits and one write of the gradient. With 16-bit logits, instructions are as scarce as bandwidth, so
// the loop over elements knows nothing of labels. A block stages a tile in shared memory. A thread per row then solves
// the row's positive and leaves -∞ in its place, whose loss and gradient as a negative are 0.
#include "cuda/focal/short_rows.h"
#include "cuda/kernel/divider.cuh"
#include "cuda/kernel/staging.cuh"
#include "cuda/kernel/total.cuh"

namespace warpstep::cuda {
namespace {

// Tuned on an H200.
constexpr int kThreads = 128, kTileBytes = 20480, kNoteBytes = 8192;
// 16-bit logits trade a little bandwidth for instructions: a block takes several tiles, and stores their positives
// outside the loop over packs.
template <class T>
constexpr bool kSavesInstructions = sizeof(T) == 2;
template <class T>
constexpr int kBlocksPerMultiprocessor = kSavesInstructions<T> ? 32 : 80;
constexpr int kIgnoredRow = -2, kNoPositive = -1;

enum class Variant {
  // Every pack is aligned and within one row.
  Aligned,
  // A pack may be misaligned, or reach into a second row.
  Ragged,
  // That, with class weights, or a loss or an upstream gradient for each element.
  General,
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
WS_DEVICE W solvePositives(const SigmoidFocal& op, const Tile& tile, const char* labels, T* x, RowNote<W>* notes,
                           W gradFactor) {
  W sum = 0;
  for (int row = threadIdx.x; row < tile.rows; row += kThreads) {
    const int32_t label =
        op.checked(Integers::load<int64_t>(labels, op.labels.dtype, row), tile.firstRow + row, FaultKind::SigmoidLabel);
    const W weight = op.weightOf<W>(label);
    const int place = row * int(op.classes) - tile.firstColumn + label;
    RowNote<W> note{weight * op.oneMinusAlpha.as<W>(), 0, 0, label < 0 ? kIgnoredRow : kNoPositive};
    if (label >= 0 && label < int(op.classes) && place >= 0 && place < tile.size) {
      const auto [loss, grad] = op.solveElement<Squared>(convert<W>(x[place]), true, weight,
                                                         gradFactor * op.upstreamAt<W>(tile.first + place));
      note = {note.negativeWeight, loss, grad, place};
      x[place] = convert<T>(-INFINITY);
      sum += loss;
    }
    notes[row] = note;
  }
  return sum;
}

// Over what its pack left there.
template <bool General, class T, class W>
WS_DEVICE void storePositive(const SigmoidFocal& op, const Tile& tile, const RowNote<W>& note) {
  if (General && !op.reduced) op.loss.as<W>()[tile.first + note.positive] = note.positiveLoss;
  if (op.grad) op.grad.as<T>()[tile.first + note.positive] = convert<T>(note.positiveGrad);
}

// The `count` elements from `first` of the tile, of which those from `split` on are in the row of `two`.
template <bool Squared, Variant Kind, int N, class T, class W>
WS_DEVICE W solvePack(const SigmoidFocal& op, const Tile& tile, const T* x, int first, int count, int split,
                      const RowNote<W>& one, const RowNote<W>& two, W gradFactor) {
  constexpr bool kAligned = Kind == Variant::Aligned, kGeneral = Kind == Variant::General;
  const auto pack =
      kAligned || isAligned(x + first) ? Pack<T>::load(x + first) : Pack<T>::template load<false>(x + first, count);
  if (kAligned && one.positive == kIgnoredRow) {
    if (op.grad) Pack<T>{}.store(op.grad.as<T>() + tile.first + first);
    return 0;
  }
  const auto counts = [&](int j) { return j < count && (j < split ? one : two).positive != kIgnoredRow; };
  W values[N], losses[N], grads[N], sum = 0;
  pack.widen(values);
  if (!kAligned && (count < N || one.positive == kIgnoredRow || two.positive == kIgnoredRow)) {
#pragma unroll
    for (int j = 0; j < N; ++j) values[j] = counts(j) ? values[j] : W(-INFINITY);
    // Keeps this a branch, where selects would cost every pack.
    asm volatile("");
  }
#pragma unroll
  for (int j = 0; j < N; ++j) {
    const auto term = sigmoidFocalTerm<Squared>(values[j], op.gamma.as<W>());
    const W weight = !kGeneral || j < split ? one.negativeWeight : two.negativeWeight;
    losses[j] = weight * term.loss;
    sum += kGeneral ? losses[j] : term.loss;
    grads[j] = weight * gradFactor * term.slope;
    if (kGeneral && op.upstream && counts(j)) grads[j] *= op.upstreamAt<W>(tile.first + first + j);
  }

  const auto store = [&](auto* out, const W(&results)[N]) {
    using Out = std::remove_reference_t<decltype(*out)>;
    const auto rounded = Pack<Out, N>::of(results);
    // Whole packs are aligned in the gradient.
    if (kAligned || (!kGeneral && count == N))
      rounded.store(out + first);
    else
      rounded.template store<false>(out + first, count);
  };
  if (kGeneral && !op.reduced) store(op.loss.as<W>() + tile.first, losses);
  if (op.grad) store(op.grad.as<T>() + tile.first, grads);
  if constexpr (!kSavesInstructions<T>) {
    if (unsigned(one.positive - first) < unsigned(count)) storePositive<kGeneral, T>(op, tile, one);
    if (!kAligned && unsigned(two.positive - first) < unsigned(count)) storePositive<kGeneral, T>(op, tile, two);
  }
  return kGeneral ? sum : one.negativeWeight * sum;
}

template <class T, int N, bool Squared, Variant Kind>
__global__ void __launch_bounds__(kThreads, blocksAtOnce(sizeof(T) == 8 ? 4 : 10, kThreads))
    sigmoidFocal(SigmoidFocal op, Window<N> window, Tiling tiling, GridTotal total) {
  awaitEarlierKernels();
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
    T* x = reinterpret_cast<T*>(
        startStaging(dynamicShared(), op.logits.as<T>() + first, size * sizeof(T), threadIdx.x, kThreads));
    const char* labels =
        startStaging(dynamicShared() + tiling.logitPacks, op.labels.as<char>() + firstRow * tiling.labelBytes,
                     tile.rows * tiling.labelBytes, threadIdx.x, kThreads);
    finishStaging();
    __syncthreads();
    W tileSum = solvePositives<Squared>(op, tile, labels, x, notes, gradFactor);
    __syncthreads();

#pragma unroll 1
    for (int at = threadIdx.x * N + int(start - first); at < size; at += kThreads * N) {
      const int from = kAligned ? at : max(at, 0), count = kAligned ? N : min(at + N, size) - from;
      const auto [row, column] = tiling.near(tile.firstColumn + from);
      const int split = tiling.near.divisor - column;
      const RowNote<W> one = notes[row], two = kAligned ? one : notes[row + (split < count)];
      tileSum += solvePack<Squared, Kind, N>(op, tile, x, from, count, split, one, two, gradFactor);
    }
    sum += tileSum;
    __syncthreads();  // before the positives go over their packs, and the next tile over this one
    if constexpr (kSavesInstructions<T>) {
      for (int row = threadIdx.x; row < tile.rows; row += kThreads) {
        const RowNote<W> note = notes[row];
        if (note.positive >= 0) storePositive<Kind == Variant::General, T>(op, tile, note);
      }
    }
  }
  if (op.reduced) total.add(op, sum);
}

// A row is at least a pack, so no pack spans three.
template <class T, int N = kPackLength<T>>
void launchOnPacks(Stream& stream, const SigmoidFocal& op) {
  using Note = RowNote<Wide<T>>;
  const Window<N> window(op.grad ? op.grad.as<T>() : op.reduced ? op.logits.as<T>() : nullptr, op.rows * op.classes);
  const int labelBytes = sizeOf(op.labels.dtype);
  const int packs =
      int(std::min<int64_t>(kTileBytes / sizeof(T), kNoteBytes / sizeof(Note) * op.classes) / (kThreads * N)) *
      kThreads;
  const int rows = int((packs * N - 1) / op.classes) + 2;
  const Tiling tiling{packs,
                      stagedPacks(packs * N * sizeof(T)),
                      stagedPacks(rows * labelBytes),
                      labelBytes,
                      divideUp(window.packs(), packs),
                      Divider<int64_t>(op.classes),
                      Divider<int32_t>(op.classes)};
  const int sharedBytes = (tiling.logitPacks + tiling.labelPacks) * kPackBytes + rows * sizeof(Note);
  const bool aligned = op.classes % N == 0 && window.isWhole() && isAligned(op.logits.data, N * sizeof(T));
  const GridTotal total(stream, cappedBlocks(stream, tiling.tiles, kBlocksPerMultiprocessor<T>));
  dispatchFlag(op.gamma.wide == 2, [&](auto squared) {
    constexpr bool kSquared = decltype(squared)::value;
    const auto kernel = !op.reduced || op.upstream || (op.weight && !aligned)
                            ? sigmoidFocal<T, N, kSquared, Variant::General>
                        : aligned ? sigmoidFocal<T, N, kSquared, Variant::Aligned>
                                  : sigmoidFocal<T, N, kSquared, Variant::Ragged>;
    launch(stream, kernel, {total.blocks, kThreads, sharedBytes}, op, window, tiling, total);
  });
  if (op.reduced) total.finish(stream, static_cast<const FocalProblem&>(op));
}

}  // namespace
}  // namespace warpstep::cuda

void warpstep::SigmoidFocal::runOnCuda(cuda::Stream& stream) const {
  if (cuda::launchOnShortRows(stream, *this)) return;
  dispatch(Floats{}, logits.dtype, [&](auto tag) { cuda::launchOnPacks<WS_TYPE(tag)>(stream, *this); });
}
