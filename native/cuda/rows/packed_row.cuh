// A row of consecutive elements, moved in aligned packs. Thread t of the group takes packs t, t + threads, and so on.
// The elements before the first whole pack and after the last are strays: chunks of one element, taken by the first
// threads. That costs far fewer instructions than masking the packs that they lie in.
#pragma once

#include "cuda/kernel/prefetch.cuh"
#include "cuda/rows/chunk.cuh"

namespace warpstep::cuda {

// The columns of a row that lie in whole, aligned packs.
struct PackedColumns {
  uint32_t begin, end;

  template <class T>
  WS_DEVICE static PackedColumns of(const T* row, uint32_t length) {
    constexpr int V = kPackLength<T>;
    const uint32_t begin = min(length, (0u - uint32_t(reinterpret_cast<uintptr_t>(row))) / uint32_t(sizeof(T)) % V);
    return {begin, length - (length - begin) % V};
  }
};

// How the arrays of a row lie in memory.
enum class Packing {
  // They all start on a pack, as do those of `loadColumns`, and have no strays.
  Whole,
  // They all start equally far into a pack.
  InPhase,
  // Only the output's packs are aligned.
  Shifted,
};

// How many strays a thread may have at each end of a row. A body that only reads needs no cache, and has smaller
// groups.
template <class T, int Cached>
constexpr int kStrayRounds = Cached == 0 && kPackLength<T> == 8 ? 2 : 1;

// `Cached` packs of each input stay in registers, and `AllCached` says that a thread has no more.
template <class T, int Inputs, Packing Packs, int Cached, bool AllCached = false>
class PackedRow {
  static constexpr int V = kPackLength<T>;
  static constexpr int kRounds = Packs == Packing::Whole ? 0 : kStrayRounds<T, Cached>;

 public:
  using W = Wide<T>;
  static constexpr int kLongestChunk = V, kSlots = Cached + 2 * kRounds;
  static constexpr bool kAllCached = AllCached;

  WS_DEVICE PackedRow(RowGroup group, const T* const (&inputs)[Inputs], uint32_t length, const T* out)
      : group_(group), member_(group.member()), length_(length), packed_{0, length} {
    if (Packs != Packing::Whole) packed_ = PackedColumns::of(Packs == Packing::Shifted ? out : inputs[0], length);
#pragma unroll
    for (int input = 0; input < Inputs; ++input) inputs_[input] = inputs[input];
#pragma unroll
    for (int slot = 0; slot < Cached; ++slot) load(slot, cache_[slot]);
#pragma unroll
    for (int stray = 0; stray < 2 * kRounds; ++stray) {
#pragma unroll
      for (int input = 0; input < Inputs; ++input) {
        if (hasStray(stray)) strays_[stray][input] = inputs_[input][columnOfStray(stray)];
      }
    }
  }

  WS_DEVICE RowGroup group() const { return group_; }
  // How far apart a chunk's elements are in the row.
  WS_DEVICE uint32_t spacing() const { return 1; }

  // Starts the cached packs of the row that is `distance` elements further on their way from device memory. That row
  // is cut into packs like this one.
  WS_DEVICE void prefetchAhead(int64_t distance) const {
    if constexpr (kHasBulkPrefetch && Packs != Packing::Shifted) {
      const uint32_t bytes = min(packed_.end - packed_.begin, uint32_t(Cached * V * group_.size)) * sizeof(T);
      if (member_ > 0 || bytes == 0) return;
#pragma unroll
      for (const T* input : inputs_) prefetchToL2(input + distance + packed_.begin, bytes);
    } else {
#pragma unroll 1
      for (int slot = 0; slot < Cached && hasPack(slot); ++slot) {
#pragma unroll
        for (const T* input : inputs_) prefetchToL2(input + distance + columnOfPack(slot));
      }
    }
  }

  // The same for this row's other packs, as many as L2 has room for.
  WS_DEVICE void prefetchRest() const {
    if (AllCached) return;
    constexpr uint32_t kLine = 128 / sizeof(T), kMost = 256 * 1024 / sizeof(T) / Inputs;
#pragma unroll 1
    for (uint32_t at = Cached * V * group_.size + member_ * kLine; at < min(length_, kMost);
         at += group_.size * kLine) {
#pragma unroll
      for (const T* input : inputs_) prefetchToL2(input + at);
    }
  }

  template <class Visit>
  WS_DEVICE void forEach(Visit visit) const {
    forEachStray(0, visit);
    forEachCachedPack(visit);
    forEachUncached(visit);
    forEachStray(kRounds, visit);
  }

  template <class Visit>
  WS_DEVICE void forEachCached(Visit visit) const {
    forEachStray(0, visit);
    forEachCachedPack(visit);
    forEachStray(kRounds, visit);
  }

  template <class Visit>
  WS_DEVICE void forEachUncached([[maybe_unused]] Visit visit) const {
    if constexpr (!AllCached) {
      constexpr int kBatch = (Cached == 0 && Packs != Packing::Shifted ? 4 : 2) / Inputs;
#pragma unroll 1
      for (int batch = Cached; hasPack(batch); batch += kBatch) {
        Pack<T> loaded[kBatch][Inputs];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) load(batch + i, loaded[i]);
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (!hasPack(batch + i)) return;
          visit(widen(false, batch + i, loaded[i]));
        }
      }
    }
  }

  // Has the compiler work from the packs again, which take half the registers of what it has made from 16-bit values.
  WS_DEVICE void forgetValues() {
#pragma unroll
    for (int slot = 0; slot < (V == 8 ? Cached : 0); ++slot) {
#pragma unroll
      for (uint32_t& word : cache_[slot][0].words) asm volatile("" : "+r"(word));
    }
  }

  // Of the strays, and of the first `slots` packs.
  template <class Visit>
  WS_DEVICE void forEachPlace(int slots, Visit visit) const {
    forEachStray(0, visit);
    forEachStray(kRounds, visit);
#pragma unroll 1
    for (int slot = 0; slot < slots && hasPack(slot); ++slot)
      visit(Chunk<W, Inputs, V>{false, slot, columnOfPack(slot), true});
  }

  // Without `InPhase`, the array need not be cut into packs like the row.
  template <bool InPhase = true, class Element, int N>
  WS_DEVICE void store(Element* row, const Chunk<W, Inputs, N>& chunk, const W (&values)[N]) const {
    Pack<Element, N>::of(values).template store<InPhase>(row + chunk.column);
  }

  template <int N>
  WS_DEVICE void loadColumns(const Dense& array, const Chunk<W, Inputs, N>& chunk, W absent, W (&values)[N]) const {
    readOrFill<T>(array, absent, values, [&](const auto* columns) {
      using Columns = Pack<std::decay_t<decltype(*columns)>, N>;
      Columns::template load<Packs == Packing::Whole>(columns + chunk.column).widen(values);
    });
  }

  template <int N>
  WS_DEVICE void zeroOutside(const Chunk<W, Inputs, N>&, W (&)[N]) const {}

 private:
  WS_DEVICE uint32_t columnOfPack(int slot) const { return packed_.begin + (member_ + slot * group_.size) * V; }
  WS_DEVICE bool hasPack(int slot) const { return columnOfPack(slot) < packed_.end; }
  // The first kRounds strays come before the packs.
  WS_DEVICE uint32_t columnOfStray(int stray) const {
    return member_ + (stray < kRounds ? stray * group_.size : packed_.end + (stray - kRounds) * group_.size);
  }
  WS_DEVICE bool hasStray(int stray) const {
    return columnOfStray(stray) < (stray < kRounds ? packed_.begin : length_);
  }

  WS_DEVICE void load(int slot, Pack<T> (&packs)[Inputs]) const {
#pragma unroll
    for (int input = 0; input < Inputs; ++input) {
      const T* const from = inputs_[input] + columnOfPack(slot);
      // Inside a branch, the shift would wait for its load before the next one could start.
      if constexpr (Packs == Packing::Shifted)
        packs[input] = Pack<T>::template load<false>(from, hasPack(slot) ? V : 0);
      else
        packs[input] = Pack<T>::load(from, hasPack(slot));
    }
  }

  WS_DEVICE Chunk<W, Inputs, V> widen(bool isCached, int slot, const Pack<T> (&packs)[Inputs]) const {
    Chunk<W, Inputs, V> chunk{isCached, slot, columnOfPack(slot), true};
#pragma unroll
    for (int input = 0; input < Inputs; ++input) packs[input].widen(chunk.values[input]);
    return chunk;
  }

  template <class Visit>
  WS_DEVICE void forEachCachedPack(Visit visit) const {
#pragma unroll
    for (int slot = 0; slot < Cached; ++slot) {
      if (!hasPack(slot)) return;
      visit(widen(true, slot, cache_[slot]));
    }
  }

  template <class Visit>
  WS_DEVICE void forEachStray(int first, Visit visit) const {
#pragma unroll
    for (int stray = first; stray < first + kRounds; ++stray) {
      if (!hasStray(stray)) return;
      Chunk<W, Inputs, 1> chunk{true, Cached + stray, columnOfStray(stray), true};
#pragma unroll
      for (int input = 0; input < Inputs; ++input) chunk.values[input][0] = convert<W>(strays_[stray][input]);
      visit(chunk);
    }
  }

  RowGroup group_;
  uint32_t member_, length_;
  PackedColumns packed_;
  const T* inputs_[Inputs];
  Pack<T> cache_[Cached > 0 ? Cached : 1][Inputs];
  T strays_[kRounds > 0 ? 2 * kRounds : 1][Inputs] = {};
};

}  // namespace warpstep::cuda
