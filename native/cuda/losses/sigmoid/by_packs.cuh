// Solves a tile of a reduced loss. With 16-bit logits, instructions are scarcer than bandwidth, so the loop over
// elements knows nothing of labels:
//   1. A thread for each row solves the row's positive and leaves -∞ in its place, whose loss and gradient as a
//      negative are 0. Ignored rows are filled with -∞ too.
//   2. Threads take the tile's 16-byte packs in turn, and treat every element as a negative.
//   3. Each positive's gradient is put over the 0 that step 2 left for it.
// For the gradient of very few neighbouring 16-bit classes, solving each positive twice costs more than it saves.
// Step 1 then only marks it for step 2.
#pragma once

#include "cuda/losses/sigmoid/box_tile.cuh"
#include "cuda/losses/sigmoid/flat_tile.cuh"
#include "cuda/losses/sigmoid/pair_compare.cuh"

namespace warpstep::cuda::sigmoid {

constexpr int kRowsAtOnce = 2;

// What ByPacks notes of each row, for step 3.
template <class T>
struct alignas(2 * sizeof(T)) PositiveNote {
  // Or kNoPositive.
  std::conditional_t<sizeof(T) == 2, int16_t, int32_t> slot;
  T grad;
};

// Reads labels of any dtype from shared memory with no branch on it, as the bytes of aligned words.
class StagedLabels {
 public:
  WS_DEVICE StagedLabels(const char* first, DType dtype, int bytes) : bytes_(bytes) {
    const unsigned skew = reinterpret_cast<uintptr_t>(first) % 4;
    word_ = reinterpret_cast<const int32_t*>(first - skew);
    // PRMT's selectors have a digit for each byte: n takes byte n of two words, and 8 + n its sign.
    const unsigned signs = 0x8888 + 0x1111 * (skew + min(bytes, 4) - 1), signDigits = 0xffff << 4 * min(bytes, 4);
    const unsigned extension = dtype == DType::UInt8 ? 0x4444 : signs;
    lowSelector_ = ((0x3210 + 0x1111 * skew) & ~signDigits) | (extension & signDigits);
    highSelector_ = bytes == 8 ? 0x7654 : extension;
  }

  // Moves on by `step` labels, a multiple of 4.
  WS_DEVICE int64_t next(int step) {
    const int32_t first = word_[0], second = bytes_ == 8 ? word_[1] : 0;
    word_ += step / 4 * bytes_;
    return bitCast<int64_t>(int2{permute(first, second, lowSelector_), permute(first, second, highSelector_)});
  }

 private:
  WS_DEVICE static int32_t permute(int32_t first, int32_t second, unsigned selector) {
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(first) : "r"(second), "r"(selector));
    return first;
  }

  const int32_t* word_;
  unsigned bytes_, lowSelector_, highSelector_;
};

// Weighted needs a BoxTile.
template <class TileType, bool Squared, bool Weighted>
struct ByPacks : StagedTile<TileType> {
  using Tile = TileType;
  using T = typename Tile::Element;
  using Base = StagedTile<Tile>;
  using Base::gradFactor;
  using Base::op;
  using Base::tile;
  static constexpr int N = kPackLength<T>, kBlocksAtOnce = 7;
  // Only float16 losses are too small for their sum to overflow.
  static constexpr bool kMayOverflow = !std::is_same_v<T, Half>;
  static constexpr bool kMayMark = std::is_same_v<Tile, FlatTile<T>> && sizeof(T) == 2;
  static constexpr int kMostToMark = 4;
  static_assert(kMostToMark <= sizeof(PositiveNote<T>));
  // What step 2 multiplies each loss by. The loop without a gradient cannot spare an instruction for that.
  template <bool WithGrad>
  static constexpr float kScale = Weighted || (WithGrad && kMayOverflow) ? kSumScale<float> : 1;

  WS_DEVICE float solve() const {
    if constexpr (Weighted) {
      // Most tiles lie within a sample, and without class weights they have one weight for all rows.
      const bool inOneSample =
          !op.sampleNormalizers || op.sampleOf(tile.firstRow) == op.sampleOf(tile.firstRow + tile.rows - 1);
      const float weight = op.template sampleFactor<float>(tile.firstRow);
      if (inOneSample && !op.weights.values && fabs(weight) < INFINITY)
        return weight *
               ByPacks<Tile, Squared, false>{{op, tile, this->layout, this->labels, weight * gradFactor}}.solve();
    }
    tile.fillUnused(convert<T>(-INFINITY));
    const bool marking = kMayMark && op.grad && op.classes <= kMostToMark;
    if (marking) clearMarks();
    float sum = 0;
    if (int(threadIdx.x / kWarp * kWarp) < tile.rows) {
      unsigned ignored = 0;
      if (marking)
        markPositives(ignored);
      else
        sum = Weighted || op.grad ? solvePositives<true>(ignored) : solvePositives<false>(ignored);
      blankRows(ignored);
    }
    __syncthreads();
    if (marking) return solveMarked();
    if (!op.grad) {
      const float negatives = solveNegatives<false>();
      // A sum that overflowed is done again by the other loop.
      if (Weighted || !kMayOverflow || negatives != INFINITY) return sum + negatives * op.negativeAlpha.narrow;
    }
    sum += solveNegatives<true>() * op.negativeAlpha.narrow;
    if (!op.grad) return sum;
    __syncthreads();
#pragma unroll 1
    for (int first = threadIdx.x; first < tile.rows; first += kRowsAtOnce * kThreads) {
      PositiveNote<T> own[kRowsAtOnce];
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; ++i) own[i] = notes()[first + i * kThreads];
#pragma unroll
      for (const PositiveNote<T> note : own) {
        if (note.slot >= 0) slots<T>()[note.slot] = note.grad;
      }
    }
    return sum;
  }

 private:
  WS_DEVICE PositiveNote<T>* notes() const {
    return reinterpret_cast<PositiveNote<T>*>(sharedPacks() + this->layout.notes);
  }

  // One slot in 33 is left out, or threads that are a pack of rows apart would meet in a bank.
  WS_DEVICE float& weightOf(int row) const {
    return reinterpret_cast<float*>(sharedPacks() + this->layout.weights)[row + unsigned(row) / kWarp];
  }

  WS_DEVICE StagedLabels ownLabels() const {
    return {this->labels + threadIdx.x * this->layout.labelBytes, op.labels.values.dtype, this->layout.labelBytes};
  }

  // A byte for each slot, in place of the notes.
  WS_DEVICE uint8_t* marks() const { return reinterpret_cast<uint8_t*>(notes()); }

  WS_DEVICE void clearMarks() const {
#pragma unroll 1
    for (int pack = threadIdx.x; pack < divideUp(tile.pitch * N, kPackBytes); pack += kThreads)
      Pack<uint8_t>{}.storeShared(marks() + pack * kPackBytes);
    __syncthreads();
  }

  WS_DEVICE void markPositives(unsigned& ignored) const {
    StagedLabels staged = ownLabels();
    unsigned bit = 1;
#pragma unroll 4
    for (int row = threadIdx.x; row < tile.rows; row += kThreads, bit *= 2) {
      const int64_t label = staged.next(kThreads);
      const bool counts = op.labels.counts(label);
      if (!counts) ignored |= bit;
      if (counts & tile.holds(row, int32_t(label))) marks()[tile.slotOf(row, int32_t(label))] = 1;
    }
  }

  WS_DEVICE float solveMarked() const {
    float sum = 0;
#pragma unroll 1
    for (int pack = threadIdx.x; pack < tile.pitch; pack += kThreads) {
      float values[N];
      Pack<T>::load(slots<T>() + pack * N).widen(values);
      const auto positives = Pack<uint8_t, N>::load(marks() + pack * N);
#pragma unroll
      for (int j = 0; j < N; ++j) {
        const auto term = op.template solveElement<Squared>(values[j], positives[j] != 0, 1.f, gradFactor);
        sum += kSumScale<float> * term.loss;
        values[j] = term.slope;
      }
      Pack<T>::of(values).storeShared(slots<T>() + pack * N);
    }
    return sum;
  }

  // Step 1, but for the rows to ignore: bit k of `ignored` is set for this thread's k-th row.
  template <bool MayHaveGrad>
  WS_DEVICE float solvePositives(unsigned& ignored) const {
    StagedLabels staged = ownLabels();
    float sum = 0;
    unsigned bit = 1;
#pragma unroll 1
    for (int first = threadIdx.x; first < tile.rows; first += kRowsAtOnce * kThreads) {
      // With no branch between them, the rows' long chains of instructions overlap.
      int places[kRowsAtOnce];
      float weights[kRowsAtOnce], positives[kRowsAtOnce];
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; ++i, bit *= 2) {
        const int row = first + i * kThreads;
        const bool exists = i == 0 || row < tile.rows;
        const int64_t label = staged.next(kThreads);
        const bool counts = exists & op.labels.counts(label);
        if (exists & !counts) ignored |= bit;
        weights[i] = !Weighted ? 1 : counts ? op.template rowWeight<float>(tile.firstRow + row, int32_t(label)) : 0;
        if (Weighted && exists) weightOf(row) = weights[i];
        const bool hasPositive = counts & tile.holds(row, int32_t(label));
        const int slot = tile.slotOf(row, int32_t(label));
        places[i] = hasPositive ? slot : kNoPositive;
        positives[i] = hasPositive ? convert<float>(slots<T>()[slot]) : INFINITY;
      }
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; ++i) {
        if (places[i] >= 0) slots<T>()[places[i]] = convert<T>(-INFINITY);
        const auto term = op.template solveElement<Squared>(positives[i], true, weights[i], gradFactor);
        sum += kSumScale<float> * term.loss;
        positives[i] = term.slope;
      }
      if (MayHaveGrad && (!Weighted || op.grad)) {
        const auto grads = Pack<T, kRowsAtOnce>::of(positives);
#pragma unroll
        for (int i = 0; i < kRowsAtOnce; ++i)
          notes()[first + i * kThreads] = {decltype(PositiveNote<T>::slot)(places[i]), grads[i]};
      }
    }
    return sum;
  }

  // The rest of step 1. A lane fills a short row alone, and the warp a long one.
  WS_DEVICE void blankRows(unsigned ignored) const {
#pragma unroll 1
    while (const unsigned lanes = __ballot_sync(kAllLanes, ignored != 0)) {
      const int row = threadIdx.x + (__ffs(ignored) - 1) * kThreads;
      if (ignored != 0) this->labelOf(row);  // which reports one that is too large
      if (tile.hasLongRows()) {
#pragma unroll 1
        for (unsigned left = lanes; left != 0; left &= left - 1)
          blankRow(__shfl_sync(kAllLanes, row, __ffs(left) - 1), threadIdx.x % kWarp, kWarp);
      } else if (ignored != 0) {
        blankRow(row, 0, 1);
      }
      ignored &= ignored - 1;
    }
  }

  WS_DEVICE void blankRow(int row, int member, int members) const {
    const auto [first, end] = tile.classesOf(row);
    const int step = tile.evenClassStep();
    if (step == 1 && end - first >= 2 * N) {
      const int begin = tile.slotOf(row, first), stop = begin + (end - first), packsFrom = (begin + N - 1) & -N,
                packsEnd = stop & -N;
      T blanks[N];
#pragma unroll
      for (T& blank : blanks) blank = convert<T>(-INFINITY);
#pragma unroll 1
      for (int slot = begin + member; slot < packsFrom; slot += members) slots<T>()[slot] = blanks[0];
#pragma unroll 1
      for (int slot = packsFrom + member * N; slot < packsEnd; slot += members * N)
        Pack<T>::of(blanks).storeShared(slots<T>() + slot);
#pragma unroll 1
      for (int slot = packsEnd + member; slot < stop; slot += members) slots<T>()[slot] = blanks[0];
    } else if (members == 1 && step > 0) {
      T* const slot = slots<T>() + tile.slotOf(row, first);
#pragma unroll 4
      for (int i = 0; i < end - first; ++i) slot[i * step] = convert<T>(-INFINITY);
    } else {
#pragma unroll 1
      for (int label = first + member; label < end; label += members)
        slots<T>()[tile.slotOf(row, label)] = convert<T>(-INFINITY);
    }
  }

  WS_DEVICE void readWeights(int pack, float (&weights)[N]) const {
    const int run = tile.runs == 1 ? 0 : tile.tiling.byPitch(pack).quotient, start = pack * N - firstSlotOf(tile, run);
    // Slots in a margin may take any weight.
    const auto within = [&](int along) { return max(0, min(along, tile.length - 1)); };
    if (tile.tiling.runs == Runs::PerClass && tile.length == tile.pitch * N) {
      const float* own = &weightOf(start);
#pragma unroll
      for (int j = 0; j < N; ++j) weights[j] = own[j];
    } else if (tile.tiling.runs == Runs::PerClass) {
#pragma unroll
      for (int j = 0; j < N; ++j) weights[j] = weightOf(within(start + j));
    } else if (op.inner == 1 && tile.runs == 1 && tile.classes % N == 0 && tile.length == tile.pitch * N) {
      const float own = weightOf(tile.tiling.bySlice(start).quotient);
#pragma unroll
      for (int j = 0; j < N; ++j) weights[j] = own;
    } else if (op.inner == 1 && tile.classes >= N) {
      // The pack reaches into at most two rows.
      const auto [rowsIn, column] = tile.tiling.bySlice(within(start));
      const int row = run + rowsIn, split = tile.classes - column + within(start) - start;
      const float own = weightOf(row), next = weightOf(min(row + 1, tile.rows - 1));
#pragma unroll
      for (int j = 0; j < N; ++j) weights[j] = j < split ? own : next;
    } else {
#pragma unroll
      for (int j = 0; j < N; ++j) weights[j] = weightOf(tile.rowOf(run, within(start + j)));
    }
  }

  // Step 2. The sum leaves out the negatives' α.
  template <bool WithGrad>
  WS_DEVICE float solveNegatives() const {
    const float factor = op.negativeAlpha.narrow * gradFactor;
    float sum = 0;
#pragma unroll(Weighted || (WithGrad && !Squared) ? 1 : 2)
    for (int pack = threadIdx.x; pack < tile.runs * tile.pitch; pack += kThreads) {
      float values[N], weights[N];
      bool above[N];
      const auto logits = Pack<T>::load(slots<T>() + pack * N);
      logits.widen(values);
      findAboveZero(logits, above);
      if constexpr (Weighted) readWeights(pack, weights);
#pragma unroll
      for (int j = 0; j < N; ++j) {
        const auto term = sigmoidFocalTerm<Squared>(values[j], above[j], op);
        const float loss = Weighted ? weights[j] * term.loss : term.loss;
        sum += kScale<WithGrad> * loss;
        values[j] = (Weighted ? weights[j] * factor : factor) * term.slope;
      }
      if (WithGrad) Pack<T>::of(values).storeShared(slots<T>() + pack * N);
    }
    return sum * (kSumScale<float> / kScale<WithGrad>);
  }
};

}  // namespace warpstep::cuda::sigmoid
