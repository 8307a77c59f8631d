// The reduced sigmoid focal loss on rows of at least a pack: one read of the logits and one write of the gradient.
//
// A block stages a tile, a run of up to 20 KB of logits that need not start on a row, in shared memory. With 16-bit
// logits, instructions are as scarce as bandwidth, so the loop over elements knows nothing of labels:
//   1. A thread for each row solves the row's positive and leaves -∞ in its place, whose loss and gradient as a
//      negative are 0.
//   2. Threads take the tile's 16-byte packs in turn, and treat every element as a negative.
//   3. Each positive's gradient is stored over the 0 that step 2 wrote for it.
#include "cuda/kernel/divider.cuh"
#include "cuda/kernel/staging.cuh"
#include "cuda/kernel/total.cuh"
#include "cuda/losses/kernels.h"

namespace warpstep::cuda {
namespace {

// Tuned on an H200.
constexpr int kThreads = 128, kTileBytes = 20480, kNoteBytes = 8192;
// 16-bit logits trade a little bandwidth for instructions: a block takes several tiles, and step 3 is a loop of its
// own, where for wider logits it is part of step 2.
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
  // Ragged, and the two rows may have different weights.
  RaggedWeighted,
};

// What step 1 leaves in shared memory for each row.
template <class W>
struct alignas(16) RowNote {
  W negativeWeight, positiveLoss, positiveGrad;
  // The positive's place in the tile, or kIgnoredRow or kNoPositive.
  int positive;
};

struct Tiling {
  int packs, logitPacks, labelPacks, labelBytes;
  int64_t tiles;
  // Both divide by the number of classes: an index in the tensor, and a place in a tile.
  Divider<int64_t> rowOfIndex;
  Divider<int32_t> rowOfPlace;
};

// A pack's `count` elements from place `first` of the tile. Those from `split` on are in the next row.
template <class W>
struct PackSpan {
  int first, count, split;
  RowNote<W> row, nextRow;
};

template <class T, bool Squared, Variant Kind>
struct Tile {
  using W = Wide<T>;
  static constexpr int N = kPackLength<T>;
  static constexpr bool kAligned = Kind == Variant::Aligned, kTwoWeights = Kind == Variant::RaggedWeighted;

  const SigmoidFocal& op;
  const Divider<int32_t>& rowOfPlace;
  W gradFactor;
  // Where the tile's gradient goes, if there is one.
  T* grad;
  int64_t firstRow;
  int size, firstColumn, rows;
  // The place of this thread's first pack. It is negative for a short pack at the start of the tensor.
  int firstPack;
  // In shared memory.
  T* logits;
  RowNote<W>* notes;

  // Step 1. Returns the sum of this thread's positives' losses.
  WS_DEVICE W solvePositives(const char* labels) const {
    W sum = 0;
    for (int row = threadIdx.x; row < rows; row += kThreads) {
      const int32_t label = op.checked(Integers::load<int64_t>(labels, op.labels.values.dtype, row), firstRow + row);
      const W weight = op.rowWeight<W>(firstRow + row, label);
      const int place = row * int(op.classes) - firstColumn + label;
      RowNote<W> note{weight * op.negativeAlpha.as<W>(), 0, 0, label < 0 ? kIgnoredRow : kNoPositive};
      if (label >= 0 && label < int(op.classes) && place >= 0 && place < size) {
        const auto [loss, grad] = op.solveElement<Squared>(convert<W>(logits[place]), true, weight, gradFactor);
        note = {note.negativeWeight, loss, grad, place};
        logits[place] = convert<T>(-INFINITY);
        sum += loss;
      }
      notes[row] = note;
    }
    return sum;
  }

  // Step 2. Returns the sum of this thread's negatives' losses.
  template <bool WithGrad>
  WS_DEVICE W solveNegatives() const {
    W sum = 0;
#pragma unroll 1
    for (int at = firstPack; at < size; at += kThreads * N) {
      const int from = kAligned ? at : max(at, 0), count = kAligned ? N : min(at + N, size) - from;
      const auto [row, column] = rowOfPlace(firstColumn + from);
      const int split = rowOfPlace.divisor - column;
      const RowNote<W> note = notes[row];
      sum += solvePack<WithGrad>({from, count, split, note, kAligned ? note : notes[row + (split < count)]});
    }
    return sum;
  }

  template <bool WithGrad>
  WS_DEVICE W solvePack(const PackSpan<W>& span) const {
    const T* from = logits + span.first;
    const auto pack =
        kAligned || isAligned(from) ? Pack<T>::load(from) : Pack<T>::template load<false>(from, span.count);
    if (kAligned && span.row.positive == kIgnoredRow) {
      if (WithGrad) Pack<T>{}.store(grad + span.first);
      return 0;
    }
    W values[N], grads[N], sum = 0;
    pack.widen(values);
    if (!kAligned && (span.count < N || span.row.positive == kIgnoredRow || span.nextRow.positive == kIgnoredRow)) {
#pragma unroll
      for (int j = 0; j < N; ++j) {
        const bool counts =
            j < span.count && (j < span.split ? span.row.positive : span.nextRow.positive) != kIgnoredRow;
        values[j] = counts ? values[j] : W(-INFINITY);
      }
      // Keeps this a branch, where selects would cost every pack.
      asm volatile("");
    }
#pragma unroll
    for (int j = 0; j < N; ++j) {
      const auto term = sigmoidFocalTerm<Squared>(values[j], op.gamma.as<W>());
      const W weight = !kTwoWeights || j < span.split ? span.row.negativeWeight : span.nextRow.negativeWeight;
      sum += kTwoWeights ? weight * term.loss : term.loss;
      grads[j] = weight * gradFactor * term.slope;
    }

    if constexpr (WithGrad) {
      // Whole packs are aligned in the gradient.
      if (kAligned || span.count == N)
        Pack<T>::of(grads).store(grad + span.first);
      else
        Pack<T>::of(grads).template store<false>(grad + span.first, span.count);
      const auto holds = [&](const RowNote<W>& note) {
        return unsigned(note.positive - span.first) < unsigned(span.count);
      };
      if (!kSavesInstructions<T> && holds(span.row)) storePositive(span.row);
      if (!kSavesInstructions<T> && !kAligned && holds(span.nextRow)) storePositive(span.nextRow);
    }
    return kTwoWeights ? sum : span.row.negativeWeight * sum;
  }

  // Step 3, for one row.
  WS_DEVICE void storePositive(const RowNote<W>& note) const { grad[note.positive] = convert<T>(note.positiveGrad); }

  // This thread's losses again, each scaled before it is added. Step 2 cannot spare an instruction for that, so this
  // runs only when its sum is not finite. It stops at a loss that is itself not finite.
  WS_DEVICE W sumWithoutOverflow() const {
    W sum = 0;
    for (int row = threadIdx.x; row < rows; row += kThreads) sum += kSumScale<W> * notes[row].positiveLoss;
    for (int at = firstPack; at < size && fabs(sum) < W(INFINITY); at += kThreads * N) {
#pragma unroll 1
      for (int place = max(at, 0); place < min(at + N, size); ++place) {
        const RowNote<W>& note = notes[rowOfPlace(firstColumn + place).quotient];
        const W loss = sigmoidFocalTerm<Squared>(convert<W>(logits[place]), op.gamma.as<W>()).loss;
        if (note.positive != kIgnoredRow) sum += kSumScale<W> * (note.negativeWeight * loss);
      }
    }
    return sum;
  }
};

template <class T, int N, bool Squared, Variant Kind>
__global__ void __launch_bounds__(kThreads, blocksAtOnce(sizeof(T) == 8 ? 4 : 10, kThreads))
    sigmoidFocal(SigmoidFocal op, Window<N> window, Tiling tiling, GridTotal total) {
  awaitEarlierKernels();
  using W = Wide<T>;
  auto* notes = reinterpret_cast<RowNote<W>*>(dynamicShared() + tiling.logitPacks + tiling.labelPacks);
  const W gradFactor = op.gradFactor<W>();
  W sum = 0;
  for (int64_t index = blockIdx.x; index < tiling.tiles; index += gridDim.x) {
    const int64_t start = index * tiling.packs * N - window.lead, first = std::max<int64_t>(start, 0);
    const int size = int(std::min(start + tiling.packs * N, window.size) - first);
    const auto [firstRow, firstColumn] = tiling.rowOfIndex(first);
    const int rows = tiling.rowOfPlace(int(firstColumn) + size - 1).quotient + 1;
    T* logits = reinterpret_cast<T*>(
        startStaging(dynamicShared(), op.logits.as<T>() + first, size * sizeof(T), threadIdx.x, kThreads));
    const char* labels =
        startStaging(dynamicShared() + tiling.logitPacks, op.labels.values.as<char>() + firstRow * tiling.labelBytes,
                     rows * tiling.labelBytes, threadIdx.x, kThreads);
    const int firstPack = threadIdx.x * N + int(start - first);
    const Tile<T, Squared, Kind> tile{op,
                                      tiling.rowOfPlace,
                                      gradFactor,
                                      op.grad.as<T>() + first,
                                      firstRow,
                                      size,
                                      int(firstColumn),
                                      rows,
                                      firstPack,
                                      logits,
                                      notes};
    finishStaging();
    __syncthreads();
    W tileSum = tile.solvePositives(labels);
    __syncthreads();
    tileSum += op.grad ? tile.template solveNegatives<true>() : tile.template solveNegatives<false>();
    sum += fabs(tileSum) < W(INFINITY) ? kSumScale<W> * tileSum : tile.sumWithoutOverflow();
    __syncthreads();  // step 3 must follow every store of step 2, and the next tile every read of this one
    if (kSavesInstructions<T> && op.grad) {
      for (int row = threadIdx.x; row < rows; row += kThreads) {
        const RowNote<W> note = notes[row];
        if (note.positive >= 0) tile.storePositive(note);
      }
    }
  }
  total.add(op, sum);
}

// A row is at least a pack, so no pack spans three.
template <class T, int N = kPackLength<T>>
void launchOnPacks(Stream& stream, const SigmoidFocal& op) {
  using Note = RowNote<Wide<T>>;
  const Window<N> window((op.grad ? op.grad : op.logits).template as<T>(), op.rows * op.classes);
  const int labelBytes = sizeOf(op.labels.values.dtype);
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
    const auto kernel = aligned             ? sigmoidFocal<T, N, kSquared, Variant::Aligned>
                        : op.isUnweighted() ? sigmoidFocal<T, N, kSquared, Variant::Ragged>
                                            : sigmoidFocal<T, N, kSquared, Variant::RaggedWeighted>;
    launch(stream, kernel, {total.blocks, kThreads, sharedBytes}, op, window, tiling, total);
  });
  total.finish(stream, static_cast<const LossOutputs&>(op));
}

}  // namespace
}  // namespace warpstep::cuda

void warpstep::SigmoidFocal::runOnCuda(cuda::Stream& stream) const {
  if (inner > 1) return cuda::launchOnPlanes(stream, *this);
  if (cuda::launchOnShortRows(stream, *this)) return;
  if (!reduced || upstream) return cuda::launchUnreduced(stream, *this);
  dispatch(Floats{}, logits.dtype, [&](auto tag) { cuda::launchOnPacks<WS_TYPE(tag)>(stream, *this); });
}
