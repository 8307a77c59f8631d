// A thread that meets the same columns in every row can keep `Arrays` values for each of them, such as weights or sums.
// Both kinds have:
//   holds(chunk)                          whether the chunk's values are kept
//   load(chunk, array, values), store(chunk, array, values)
//   addUp(array, totals)                  sums the block's groups, and writes each kept column's total. It is called by
//                                         every thread, after the last row.
#pragma once

#include "cuda/kernel/divider.cuh"
#include "cuda/kernel/staging.cuh"
#include "cuda/rows/packed_row.cuh"

namespace warpstep::cuda {

// Which rows the groups of a grid take: group g takes rows g, g + groups, and so on.
struct Turns {
  RowGroup group;
  Divider<int32_t> groupSize;
  int64_t groups;
  // For how many of its packs a thread keeps values.
  int slots;
};

// For a PackedRow with `Cached` packs. A warp's values lie as [stray][array][lane] and then as
// [slot][array][pack][lane], so its accesses are consecutive, and a thread's offsets are constants.
template <class T, int Arrays, int Cached>
class KeptInSharedMemory {
  using W = Wide<T>;
  static constexpr int V = kPackLength<T>, kPerPack = kPackLength<W>;
  static constexpr int kForStrays = 2 * Arrays * kWarp, kPerSlot = Arrays * V * kWarp;

 public:
  static constexpr int bytesPerWarp(int slots) { return (kForStrays + slots * kPerSlot) * sizeof(W); }

  // `rows` are dense, and are cut into packs like the rows that are visited.
  WS_DEVICE KeptInSharedMemory(const Turns& turns, const T* rows, uint32_t length)
      : turns_(turns), rows_(rows), length_(length) {}

  WS_DEVICE int slots() const { return turns_.slots; }

  template <class AnyChunk>
  WS_DEVICE bool holds(const AnyChunk& chunk) const {
    return chunk.isCached || chunk.slot < turns_.slots;
  }

  template <class AnyChunk, int N>
  WS_DEVICE void load(const AnyChunk& chunk, int array, W (&values)[N]) const {
    if constexpr (N == 1) {
      values[0] = ofStray(threadIdx.x, chunk.slot - Cached, array);
    } else {
#pragma unroll
      for (int first = 0; first < V; first += kPerPack) {
        const auto pack = Pack<W>::load(&ofPack(threadIdx.x, chunk.slot, array, first));
#pragma unroll
        for (int i = 0; i < kPerPack; ++i) values[first + i] = pack[i];
      }
    }
  }

  template <class AnyChunk, int N>
  WS_DEVICE void store(const AnyChunk& chunk, int array, const W (&values)[N]) const {
    if constexpr (N == 1) {
      ofStray(threadIdx.x, chunk.slot - Cached, array) = values[0];
    } else {
#pragma unroll
      for (int first = 0; first < V; first += kPerPack) {
        W part[kPerPack];
#pragma unroll
        for (int i = 0; i < kPerPack; ++i) part[i] = values[first + i];
        Pack<W>::of(part).storeShared(&ofPack(threadIdx.x, chunk.slot, array, first));
      }
    }
  }

  // A thread for each column. Only a group that is a whole block can have columns that are not kept.
  WS_DEVICE void addUp(int array, W* totals) const {
    __syncthreads();
    const RowGroup group = turns_.group;
    const int64_t firstGroup = int64_t(blockIdx.x) * group.perBlock();
    const int groups = int(min(int64_t(group.perBlock()), turns_.groups - firstGroup));
#pragma unroll 1
    for (uint32_t column = threadIdx.x; column < length_; column += blockDim.x) {
      W total = 0;
      bool isKept = true;
#pragma unroll 2
      for (int own = 0; own < groups; ++own) {
        const auto packed = PackedColumns::of(rows_ + (firstGroup + own) * length_, length_);
        const auto [slot, member] = turns_.groupSize(int((column - packed.begin) / V));
        const int leader = own * group.size;
        if (column < packed.begin)
          total += ofStray(leader + column, 0, array);
        else if (column >= packed.end)
          total += ofStray(leader + column - packed.end, 1, array);
        else if ((isKept = slot < turns_.slots))
          total += ofPack(leader + member, slot, array, (column - packed.begin) % V);
      }
      if (isKept) totals[column] = total;
    }
  }

 private:
  WS_DEVICE W* ofWarp(uint32_t thread) const {
    return reinterpret_cast<W*>(dynamicShared()) + thread / kWarp * (kForStrays + turns_.slots * kPerSlot);
  }
  WS_DEVICE W& ofStray(uint32_t thread, int stray, int array) const {
    return (ofWarp(thread) + thread % kWarp)[(stray * Arrays + array) * kWarp];
  }
  WS_DEVICE W& ofPack(uint32_t thread, int slot, int array, int i) const {
    return (ofWarp(thread) +
            thread % kWarp *
                kPerPack)[kForStrays + slot * kPerSlot + (array * V + i / kPerPack * kPerPack) * kWarp + i % kPerPack];
  }

  const Turns& turns_;
  const T* rows_;
  uint32_t length_;
};

// For an ElementRow whose `Slots` chunks of N are all cached.
template <class W, int Arrays, int Slots, int N>
class KeptInRegisters {
 public:
  // `addUp` needs so much shared memory for each thread.
  static constexpr int kBytesToAddUp = Slots * N * sizeof(W);

  WS_DEVICE KeptInRegisters(RowGroup group, int length) : group_(group), length_(length) {}

  WS_DEVICE int slots() const { return Slots; }

  template <class AnyChunk>
  WS_DEVICE bool holds(const AnyChunk&) const {
    return true;
  }

  template <class AnyChunk>
  WS_DEVICE void load(const AnyChunk& chunk, int array, W (&values)[N]) const {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = values_[array][chunk.slot * N + i];
  }

  template <class AnyChunk>
  WS_DEVICE void store(const AnyChunk& chunk, int array, const W (&values)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) values_[array][chunk.slot * N + i] = values[i];
  }

  WS_DEVICE void addUp(int array, W* totals) const {
    W* const shared = reinterpret_cast<W*>(dynamicShared());
    __syncthreads();
#pragma unroll
    for (int i = 0; i < Slots * N; ++i) shared[i * blockDim.x + threadIdx.x] = values_[array][i];
    __syncthreads();
#pragma unroll 1
    for (int column = threadIdx.x; column < length_; column += blockDim.x) {
      // The last chunk is in slot 0.
      const int place = (column >> group_.memberBits) + N, last = ((length_ - 1) >> group_.memberBits) / N + 1;
      const W* const own = shared + (place / N == last ? place % N : place) * blockDim.x + (column & (group_.size - 1));
      W total = 0;
#pragma unroll 4
      for (int leader = 0; leader < int(blockDim.x); leader += group_.size) total += own[leader];
      totals[column] = total;
    }
  }

 private:
  RowGroup group_;
  int length_;
  W values_[Arrays][Slots * N];
};

}  // namespace warpstep::cuda
