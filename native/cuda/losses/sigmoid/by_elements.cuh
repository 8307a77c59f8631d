// Solves a tile by looking up each element's row. An unreduced loss, an upstream gradient and float64 leave time for
// that. Threads take a run's elements in groups, each of which is an aligned pack of the unreduced loss.
#pragma once

#include "cuda/kernel/prefetch.cuh"
#include "cuda/losses/sigmoid/box_tile.cuh"

namespace warpstep::cuda::sigmoid {

// What ByElements notes of each row.
template <class W>
struct alignas(2 * sizeof(W)) RowNote {
  // The slot of the row's positive, or kIgnoredRow or kNoPositive.
  int positive;
  W weight;
};

template <class T, bool Squared>
struct ByElements : StagedTile<BoxTile<T>> {
  using Tile = BoxTile<T>;
  using Base = StagedTile<Tile>;
  using Base::op;
  using Base::tile;
  using W = Wide<T>;
  static constexpr int kGroup = kPackLength<W>, kTurnsAhead = 2, kBlocksAtOnce = sizeof(T) == 8 ? 4 : 8;

  WS_DEVICE W solve() const {
#pragma unroll 1
    for (int row = threadIdx.x; row < tile.rows; row += kThreads) {
      const int32_t label = this->labelOf(row);
      const int positive = label < 0 ? kIgnoredRow : tile.holds(row, label) ? tile.slotOf(row, label) : kNoPositive;
      notes()[row] = {positive, op.template rowWeight<W>(tile.firstRow + row, label)};
    }
    __syncthreads();
    W sum = 0;
    forEachRun(tile, [&](int run, int member, int members) {
      sum += op.grad ? solveRun<true>(run, member, members) : solveRun<false>(run, member, members);
    });
    return sum;
  }

 private:
  WS_DEVICE RowNote<W>* notes() const { return reinterpret_cast<RowNote<W>*>(sharedPacks() + this->layout.notes); }
  WS_DEVICE int64_t indexOf(int run) const { return tile.firstIndex + run * tile.runStride(0); }

  template <bool WithGrad>
  WS_DEVICE W solveRun(int run, int member, int members) const {
    const int firstSlot = firstSlotOf(tile, run);
    W* const losses = op.loss.template as<W>() + indexOf(run);
    const Window<kGroup, int> window(losses, tile.length);
    W sum = 0;
#pragma unroll 1
    for (int group = member; group < window.packs(); group += members) {
      const auto [first, count] = window.span(group);
      W factors[kGroup], values[kGroup];
      RowNote<W> own[kGroup];
      readNotes(run, first, own);
      const int ahead = min(kTurnsAhead * members * kGroup, tile.length - 1 - first);
      readFactors(WithGrad && op.upstream, indexOf(run) + first, count, ahead, factors);
      T* const logits = slots<T>() + firstSlot + first;
#pragma unroll
      for (int j = 0; j < kGroup; ++j) {
        const W x = convert<W>(j < count ? logits[j] : T{});
        const auto term =
            op.template solveElement<Squared>(x, firstSlot + first + j == own[j].positive, own[j].weight, factors[j]);
        const bool counts = j < count && own[j].positive != kIgnoredRow;
        values[j] = counts ? term.loss : W(0);
        factors[j] = counts ? term.slope : W(0);
        sum += kSumScale<W> * values[j];
      }
      if (!op.reduced) Pack<W>::of(values).template store<false>(losses + first, count);
#pragma unroll
      for (int j = 0; j < kGroup; ++j) {
        if (WithGrad && j < count) logits[j] = convert<T>(factors[j]);
      }
    }
    return sum;
  }

  WS_DEVICE void readNotes(int run, int first, RowNote<W> (&own)[kGroup]) const {
    const auto [slice, column] = tile.tiling.bySlice(first);
    if (op.inner == 1 && column + kGroup <= tile.classes) {
      const RowNote<W> note = notes()[run + slice];
#pragma unroll
      for (int j = 0; j < kGroup; ++j) own[j] = note;
    } else if (tile.tiling.runs == Runs::PerClass) {
#pragma unroll
      for (int j = 0; j < kGroup; ++j) own[j] = notes()[min(first + j, tile.length - 1)];
    } else {
#pragma unroll
      for (int j = 0; j < kGroup; ++j) own[j] = notes()[tile.rowOf(run, min(first + j, tile.length - 1))];
    }
  }

  // Also brings into L2 the upstream gradient that is `ahead` elements on.
  WS_DEVICE void readFactors(bool hasUpstream, int64_t index, int count, int ahead, W (&factors)[kGroup]) const {
#pragma unroll
    for (W& factor : factors) factor = 1;
    if (hasUpstream) {
      withElementType(Floats{}, op.upstream.dtype, [&](auto zero) {
        const auto* upstream = op.upstream.template as<decltype(zero)>() + index;
        prefetchToL2(upstream + ahead);
#pragma unroll
        for (int j = 0; j < kGroup; ++j) factors[j] = convert<W>(j < count ? upstream[j] : zero);
      });
    }
#pragma unroll
    for (W& factor : factors) factor *= this->gradFactor;
  }
};

}  // namespace warpstep::cuda::sigmoid
