// The frame of the kernels that do a whole pass over a 16-bit channels-last tensor in one cooperative launch.
//
// The tensor is a matrix of [pixels, channels], cut into tiles of columns. Each multiprocessor runs one block, and the
// blocks of a tile take turns at its rows. A streaming thread keeps to one pack of columns, and moves its packs through
// a ring of slots in shared memory that only it touches, so the ring needs no barrier. It sweeps down to sum, and then,
// after a grid-wide barrier, back up to write. The rows that it read last are still in its ring or in L2 by then, and
// those that it read first in slots outside the ring. Extra threads, one for each column of the tile, do the
// per-channel work.
#pragma once

#include <cooperative_groups.h>

#include "cuda/kernel/reduce.cuh"
#include "cuda/kernel/staging.cuh"
#include "math/batch_norm.h"

namespace warpstep::cuda::on_chip {

constexpr int N = 8;
constexpr int kStreamers = 512, kStreamerWarps = kStreamers / kWarp, kMostColumns = 128;
constexpr int kThreads = kStreamers + kMostColumns;
constexpr int kArrayBytes = kStreamers * kPackBytes;

struct Shared {
  float2 partials[kStreamerWarps][kMostColumns];
  // The tile's own copies of the per-channel tables, each [rows, kMostColumns].
  float statistics[kStatisticsRows * kMostColumns], corrections[kCorrectionRows * kMostColumns];
  double affine[2][kMostColumns];

  WS_DEVICE static ChannelTable tableOf(float* values) { return {{values, DType::Float32}, kMostColumns}; }
  WS_DEVICE static ChannelTable tableOf(double* values) { return {{values, DType::Float64}, kMostColumns}; }
};

struct Tiling {
  int32_t rows, channels;
  // A tile is 2^packShift packs wide.
  int packShift, tiles, splits;
  int slots, slotBytes;
  // The first slots keep what they are first given, and the rest form the ring.
  int pinned = 0;

  WS_INLINE int width() const { return N << packShift; }
  // How many rows a block takes at a time.
  WS_INLINE int levels() const { return kStreamers >> packShift; }
  WS_INLINE int blocks() const { return tiles * splits; }
};

// What a thread knows of its place.
struct Place {
  const Tiling& tiling;
  int tile, split;
  // Of a streaming thread: its first column in the tile, its rows, and where they start, in elements.
  int column, steps;
  int64_t start, stride;

  WS_DEVICE explicit Place(const Tiling& tiling) : tiling(tiling) {
    split = blockIdx.x / tiling.tiles;
    tile = blockIdx.x - split * tiling.tiles;
    column = (threadIdx.x & ((1 << tiling.packShift) - 1)) * N;
    const int firstRow = split * tiling.levels() + (threadIdx.x >> tiling.packShift);
    const int rowStride = tiling.splits * tiling.levels();
    steps = streams() ? (tiling.rows - firstRow + rowStride - 1) / rowStride : 0;
    start = int64_t(firstRow) * tiling.channels + tile * tiling.width() + column;
    stride = int64_t(rowStride) * tiling.channels;
  }

  WS_DEVICE static bool streams() { return threadIdx.x < kStreamers; }
  // Of a per-channel thread: whether the tile has a column for it, which that is, and its channel.
  WS_DEVICE bool ownsColumn() const { return !streams() && ownColumn() < tiling.width(); }
  WS_DEVICE static int ownColumn() { return int(threadIdx.x) - kStreamers; }
  WS_DEVICE int64_t ownChannel() const { return tile * tiling.width() + ownColumn(); }
};

// A slot holds one pack of each array. Depth is how many slots are being fetched at a time.
template <int Depth>
class Ring {
 public:
  WS_DEVICE explicit Ring(const Place& place)
      : place_(place),
        slots_(reinterpret_cast<char*>(dynamicShared()) + threadIdx.x * kPackBytes),
        begin_(place.tiling.pinned * place.tiling.slotBytes),
        end_(place.tiling.slots * place.tiling.slotBytes) {}

  template <class T>
  WS_DEVICE static T* packIn(char* slot, int array) {
    return reinterpret_cast<T*>(slot + array * kArrayBytes);
  }
  template <class T>
  WS_DEVICE static void fetch(char* slot, int array, const T* from) {
    // No L2 eviction hint: with one, ptxas 13.0 can emit an illegal instruction for sm_90.
    __pipeline_memcpy_async(packIn<T>(slot, array), from, kPackBytes);
  }

  // Calls fetch(slot, index) ahead of visit(slot, index, step), for each of the thread's packs.
  template <class Fetch, class Visit>
  WS_DEVICE void sweepDown(Fetch fetch, Visit visit) const {
    Cursor ahead{0, 0, place_.start}, here = ahead;
    const auto fetchNext = [&] {
      if (ahead.step < place_.steps) fetch(slots_ + ahead.offset, ahead.index);
      __pipeline_commit();
      advance(ahead);
    };
#pragma unroll 1
    for (int i = 1; i < Depth; ++i) fetchNext();
#pragma unroll 1
    for (; here.step < place_.steps; advance(here)) {
      fetchNext();
      awaitOldest();
      visit(slots_ + here.offset, here.index, here.step);
    }
  }

  // Starts the fetches of the sweep up, which then overlap the barrier. Calls fetch(slot, index, kept), where `kept`
  // says that the slot still holds what the sweep down left in it.
  template <class Fetch>
  WS_DEVICE void turn(Fetch fetch) {
    const int last = place_.steps - 1;
    const int pinned = place_.tiling.pinned,
              slot = last < pinned ? max(last, 0) : pinned + (last - pinned) % ringSlots();
    here_ = ahead_ = {last, slot * place_.tiling.slotBytes, place_.start + last * place_.stride};
#pragma unroll 1
    for (int i = 1; i < Depth; ++i) fetchPrevious(fetch);
  }

  // Writes visit(slot, index), a pack, to `out`.
  template <class T, class Fetch, class Visit>
  WS_DEVICE void sweepUp(T* out, Fetch fetch, Visit visit) {
#pragma unroll 1
    for (; here_.step >= 0; retreat(here_)) {
      fetchPrevious(fetch);
      awaitOldest();
      visit(slots_ + here_.offset, here_.index).store(out + here_.index);
    }
  }

 private:
  struct Cursor {
    int step, offset;
    int64_t index;
  };

  WS_DEVICE int ringSlots() const { return place_.tiling.slots - place_.tiling.pinned; }
  WS_DEVICE static void awaitOldest() {
    __pipeline_wait_prior(Depth - 1);
    // No barrier follows, so the compiler must be told that the slot has changed.
    asm volatile("" ::: "memory");
  }
  WS_DEVICE void advance(Cursor& cursor) const {
    const int next = cursor.offset + place_.tiling.slotBytes;
    cursor = {cursor.step + 1, next == end_ ? begin_ : next, cursor.index + place_.stride};
  }
  WS_DEVICE void retreat(Cursor& cursor) const {
    cursor = {cursor.step - 1,
              (cursor.offset == begin_ && cursor.step > place_.tiling.pinned ? end_ : cursor.offset) -
                  place_.tiling.slotBytes,
              cursor.index - place_.stride};
  }
  template <class Fetch>
  WS_DEVICE void fetchPrevious(Fetch fetch) {
    if (ahead_.step >= 0)
      fetch(slots_ + ahead_.offset, ahead_.index,
            ahead_.step < place_.tiling.pinned || ahead_.step >= place_.steps - ringSlots());
    __pipeline_commit();
    retreat(ahead_);
  }

  const Place& place_;
  char* const slots_;
  const int begin_, end_;
  Cursor ahead_, here_;
};

WS_DEVICE float2 operator+(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }

// Every thread calls it. A per-channel thread gets the block's sums of its column.
WS_DEVICE float2 sumOverBlock(const Place& place, Shared& shared, float2 (&sums)[N]) {
  if (place.streams()) {
    const int packs = 1 << place.tiling.packShift;
    for (int distance = kWarp / 2; distance >= packs; distance /= 2) {
#pragma unroll
      for (float2& sum : sums) sum = sum + shuffleXor(sum, distance);
    }
    if (threadIdx.x % kWarp < packs) {
#pragma unroll
      for (int j = 0; j < N; ++j) shared.partials[threadIdx.x / kWarp][place.column + j] = sums[j];
    }
  }
  __syncthreads();
  float2 total{};
#pragma unroll
  for (int warp = 0; warp < kStreamerWarps; ++warp) {
    if (place.ownsColumn()) total = total + shared.partials[warp][place.ownColumn()];
  }
  return total;
}

// Every thread calls it, after the grid's barrier. A per-channel thread gets the sum over the tile's blocks of
// term(split, that block's partial, the first block's), in the same order in every block. Partials are [splits,
// channels].
template <class Term>
WS_DEVICE float2 sumOverTile(const Place& place, Shared& shared, const float2* partials, Term term) {
  constexpr int kUnroll = 9;
  const Tiling& tiling = place.tiling;
  const int width = tiling.width(), parts = tiling.levels() / N;
  if (place.streams()) {
    const int column = threadIdx.x & (width - 1), part = threadIdx.x >> tiling.packShift >> 3;
    const float2* own = partials + place.tile * width + column;
    const float2 first = __ldcg(own);
    float2 sum{};
#pragma unroll 1
    for (int base = part; base < tiling.splits; base += kUnroll * parts) {
      float2 loaded[kUnroll];
#pragma unroll
      for (int i = 0; i < kUnroll; ++i)
        loaded[i] = __ldcg(own + min(base + i * parts, tiling.splits - 1) * tiling.channels);
#pragma unroll
      for (int i = 0; i < kUnroll; ++i) {
        if (base + i * parts < tiling.splits) sum = sum + term(base + i * parts, loaded[i], first);
      }
    }
    shared.partials[part][column] = sum;
  }
  __syncthreads();
  float2 total{};
  for (int part = 0; place.ownsColumn() && part < parts; ++part)
    total = total + shared.partials[part][place.ownColumn()];
  return total;
}

}  // namespace warpstep::cuda::on_chip
