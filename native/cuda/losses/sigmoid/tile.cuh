// What the two kinds of tile, FlatTile and BoxTile, have in common, and how a block moves one.
//
// In memory a tile is `runs` equally long runs of neighbouring logits. Each is staged in shared memory as the aligned
// 16-byte packs that cover it, `pitch` packs after the run before. A slot is an element's index in that copy. The tile
// has logits of `rows` rows from `firstRow` on; its methods count rows from there, and classes from 0.
#pragma once

#include "core/ops/focal.h"
#include "cuda/kernel/bulk.cuh"
#include "cuda/losses/row_tiles.cuh"

namespace warpstep::cuda::sigmoid {

constexpr int kThreads = 128;
// A thread notes which of its rows are ignored in the bits of a word.
constexpr int kMostRows = 32 * kThreads;
// From this many neighbouring classes on, a row is worth sharing between lanes.
constexpr int kLongRow = 256;

// It starts on a line. Otherwise every line that is copied would be split in two, which costs a tenth of the bandwidth.
WS_DEVICE uint4* sharedPacks() {
  extern __shared__ __align__(kPacksPerLine * kPackBytes) uint4 lines[];
  return lines;
}

template <class T>
WS_DEVICE T* slots() {
  return reinterpret_cast<T*>(sharedPacks());
}

// The classes from `first` up to `end`.
struct ClassRange {
  int first, end;
};

// The shared memory for a tile. Smaller tiles spread a small problem over the whole GPU.
inline int64_t tileBytesFor(const Stream& stream, int64_t allBytes, int mostBytes) {
  constexpr int kFewestBytes = 4096, kTilesPerMultiprocessor = 8;
  return std::clamp<int64_t>(allBytes / (kTilesPerMultiprocessor * stream.properties().multiprocessors), kFewestBytes,
                             mostBytes);
}

// Calls visit(run, member, members) on the threads that share each run: the block if there is one, or else a warp.
template <class Tile, class Visit>
WS_DEVICE void forEachRun(const Tile& tile, Visit visit) {
  const int members = tile.runs == 1 ? kThreads : kWarp;
#pragma unroll 1
  for (int run = tile.runs == 1 ? 0 : threadIdx.x / kWarp; run < tile.runs; run += kThreads / kWarp)
    visit(run, int(threadIdx.x) & (members - 1), members);
}

// Sets the slots before and after each run. They are fewer than two packs, except at the end of a plane.
template <class Tile, class T>
WS_DEVICE void fillMargins(const Tile& tile, T value) {
  constexpr int N = kPackLength<T>;
#pragma unroll 1
  for (int margin = threadIdx.x % (2 * N); margin < tile.pitch * N - tile.length; margin += 2 * N) {
#pragma unroll 1
    for (int run = threadIdx.x / (2 * N); run < tile.runs; run += kThreads / (2 * N))
      slots<T>()[run * tile.pitch * N + margin + (margin < tile.leadOf(run) ? 0 : tile.length)] = value;
  }
}

template <class Tile>
WS_DEVICE int firstSlotOf(const Tile& tile, int run) {
  return run * tile.pitch * Tile::N + tile.leadOf(run);
}

// Every thread of the block makes each call.
template <class Tile>
class TileMover {
 public:
  using T = typename Tile::Element;

  // Stages the logits, and the packs that cover the `labelBytes` at `labels`.
  WS_DEVICE void load(const SigmoidFocal& op, const Tile& tile, uint4* stagedLabels, const char* labels,
                      int labelBytes) {
    const T* logits = tile.start(op.logits, op.logitGap);
    const auto runAt = [&](int run) { return logits + run * tile.runStride(op.logitGap); };
    const int bytes = tile.length * sizeof(T);
#ifdef WS_HAS_BULK_COPIES
    if (threadIdx.x == 0) loads_.start(stagedLabels, labels, labelBytes);
    forEachOwnRun(tile, [&](int run) { loads_.start(sharedPacks() + run * tile.pitch, runAt(run), bytes); });
    loads_.finish();
#else
    startStaging(stagedLabels, labels, labelBytes, threadIdx.x, kThreads);
    forEachRun(tile, [&](int run, int member, int members) {
      startStaging(sharedPacks() + run * tile.pitch, runAt(run), bytes, member, members);
    });
    finishStaging();
    __syncthreads();
#endif
  }

  // Stores the slots as the gradient, if there is one. Afterwards the next tile may be loaded.
  WS_DEVICE void finish(const SigmoidFocal& op, const Tile& tile) const {
#ifdef WS_HAS_BULK_COPIES
    yieldSharedToBulkCopies();
#endif
    __syncthreads();
    if (!op.grad) return;
    T* const grad = tile.start(op.grad, op.gradGap);
    const int64_t stride = tile.runStride(op.gradGap);
    // Where instructions are to spare, ordinary stores use the bus slightly better.
    const bool savesInstructions = sizeof(T) == 2 || tile.runs > 1;
    if (!savesInstructions || !storeInBulk(op, tile, grad, stride)) {
      forEachRun(tile, [&](int run, int member, int members) {
        storeTile(grad + run * stride, slots<T>() + firstSlotOf(tile, run), tile.length, member, members);
      });
    }
    __syncthreads();
  }

 private:
#ifdef WS_HAS_BULK_COPIES
  BulkLoads loads_;

  // A warp starts its lanes' copies one after another, so the runs are dealt out to the warps in turn.
  template <class Visit>
  WS_DEVICE static void forEachOwnRun(const Tile& tile, Visit visit) {
#pragma unroll 1
    for (int run = threadIdx.x % kWarp * (kThreads / kWarp) + threadIdx.x / kWarp; run < tile.runs; run += kThreads)
      visit(run);
  }

  // Returns false, having stored nothing, unless each run lies in the gradient's packs as it does in the logits'.
  WS_DEVICE static bool storeInBulk(const SigmoidFocal& op, const Tile& tile, T* grad, int64_t stride) {
    constexpr int N = Tile::N;
    if (Window<N, int>(grad, 0).lead != tile.leadOf(0) || (tile.runs > 1 && int(op.gradGap - op.logitGap) % N != 0))
      return false;
    // Where a run's whole packs begin and end.
    const auto wholePacksOf = [&](int run) {
      const int head = min(tile.length, -tile.leadOf(run) & (N - 1));
      return int2{head, head + ((tile.length - head) & -N)};
    };
    forEachOwnRun(tile, [&](int run) {
      const auto [head, end] = wholePacksOf(run);
      if (end > head)
        startBulkStore(grad + run * stride + head, slots<T>() + firstSlotOf(tile, run) + head,
                       (end - head) * sizeof(T));
    });
    if (tile.length != tile.pitch * N) {
      const int member = threadIdx.x % (2 * N);
#pragma unroll 1
      for (int run = threadIdx.x / (2 * N); run < tile.runs; run += kThreads / (2 * N)) {
        const auto [head, end] = wholePacksOf(run);
        const int single = member < head ? member : end + member - head;
        if (single < tile.length) grad[run * stride + single] = slots<T>()[firstSlotOf(tile, run) + single];
      }
    }
    finishBulkStores();
    return true;
  }
#else
  WS_DEVICE static bool storeInBulk(const SigmoidFocal&, const Tile&, T*, int64_t) { return false; }
#endif
};

// What follows the logits in shared memory, as offsets in packs.
struct SharedLayout {
  int labels, notes, weights;
  int labelBytes;
};

// A tile that is in shared memory, with its labels. It is the base of the solvers, whose `solve` turns its logits into
// their gradient, and returns this thread's part of its loss, times kSumScale.
template <class Tile>
struct StagedTile {
  using W = Wide<typename Tile::Element>;
  const SigmoidFocal& op;
  const Tile& tile;
  const SharedLayout& layout;
  const char* labels;
  W gradFactor;

  WS_DEVICE int32_t labelOf(int row) const {
    return op.checked(Integers::load<int64_t>(labels, op.labels.values.dtype, row), tile.firstRow + row);
  }
};

constexpr int kIgnoredRow = -2, kNoPositive = -1;

}  // namespace warpstep::cuda::sigmoid
