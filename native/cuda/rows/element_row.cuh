// A row that is moved an element at a time, because it lies in shared memory or its elements are `step` apart. A chunk
// is N elements that lie a group apart, so neighbouring threads take neighbouring elements.
#pragma once

#include "cuda/rows/chunk.cuh"

namespace warpstep::cuda {

// `Offset` is the type that holds a column times the step. `Cached` chunks stay in registers, and `AllCached` says that
// a thread has no more. Then slot 0 is the row's last chunk, so that no other needs a test for each element.
template <class T, int Inputs, class Offset, int Cached, bool AllCached, int N = 4>
class ElementRow {
  // A single chunk that one thread has to itself, with a step of 1.
  static constexpr bool kAlone = AllCached && Cached == 1;

 public:
  using W = Wide<T>;
  using OwnChunk = Chunk<W, Inputs, N>;
  static constexpr int kLongestChunk = N, kSlots = Cached > 0 ? Cached : 1;
  static constexpr bool kAllCached = AllCached;

  // A row with places but no values.
  WS_DEVICE ElementRow(RowGroup group, uint32_t length)
      : group_(group),
        member_(group.member()),
        length_(length),
        fullChunks_(kAlone ? 0 : fullChunksOf(group, length)) {}

  WS_DEVICE ElementRow(RowGroup group, const T* const (&inputs)[Inputs], uint32_t length, uint32_t step, W padding)
      : ElementRow(group, length) {
    step_ = step, padding_ = convert<T>(padding);
#pragma unroll
    for (int input = 0; input < Inputs; ++input) inputs_[input] = inputs[input];
#pragma unroll
    for (int slot = 0; slot < Cached; ++slot) {
      if (AllCached && !has(slot)) break;
      load(slot, isFull(slot), cache_[slot]);
    }
  }

  // How many chunks come before the last.
  WS_DEVICE static int fullChunksOf(RowGroup group, uint32_t length) {
    return (max(length, 1u) - 1) / N >> group.memberBits;
  }

  WS_DEVICE RowGroup group() const { return group_; }
  // How far apart a chunk's elements are in the row.
  WS_DEVICE uint32_t spacing() const { return group_.size; }

  template <class Visit>
  WS_DEVICE void forEach(Visit visit) const {
    forEachCached(visit);
    forEachUncached(visit);
  }

  template <class Visit>
  WS_DEVICE void forEachCached(Visit visit) const {
#pragma unroll
    for (int slot = 0; slot < Cached; ++slot) {
      if (!has(slot)) return;
      visit(widen(true, slot, isFull(slot), cache_[slot]));
    }
  }

  template <class Visit>
  WS_DEVICE void forEachUncached([[maybe_unused]] Visit visit) const {
    if constexpr (!AllCached) {
      const auto visitSlot = [&](int slot, bool full) {
        Loaded loaded;
        load(slot, full, loaded);
        visit(widen(false, slot, full, loaded));
      };
      int slot = Cached;
#pragma unroll(sizeof(Offset) == 8 ? 2 : 1)
      for (; columnOf(slot, N - 1) < length_; ++slot) visitSlot(slot, true);
      if (has(slot)) visitSlot(slot, false);
    }
  }

  template <class Visit>
  WS_DEVICE void forEachPlace(int /*slots*/, Visit visit) const {
#pragma unroll
    for (int slot = 0; slot < Cached; ++slot) visit(OwnChunk{true, slot, columnOf(slot, 0), false});
  }

  WS_DEVICE void forgetValues() {}

  template <bool InPhase = true>
  WS_DEVICE void store(T* row, const OwnChunk& chunk, const W (&values)[N]) const {
    constexpr int V = kPackLength<T>;
    const auto pack = Pack<T, N>::of(values);
    if constexpr (kAlone && N >= V) {
      if (length_ == N) return pack.storeShared(row);
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (chunk.isFull || columnOf(chunk.slot, i) < length_) *addressOf(row, chunk.slot, i) = pack[i];
    }
  }

  WS_DEVICE void loadColumns(const Dense& array, const OwnChunk& chunk, W absent, W (&values)[N]) const {
    readOrFill<T>(array, absent, values, [&](const auto* columns) {
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = convert<W>(columns[min(columnOf(chunk.slot, i), length_ - 1)]);
    });
  }

  WS_DEVICE void zeroOutside(const OwnChunk& chunk, W (&values)[N]) const {
    if (chunk.isFull) return;
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = columnOf(chunk.slot, i) < length_ ? values[i] : 0;
  }

 private:
  // An element for each register, so that nothing waits for a load before its value is asked for.
  using Loaded = Pack<T, 1>[Inputs][N];

  // Among the thread's elements.
  WS_DEVICE uint32_t placeOf(int slot, int i) const {
    return (!AllCached ? slot : slot == 0 ? fullChunks_ : slot - 1) * N + i;
  }
  WS_DEVICE uint32_t columnOf(int slot, int i) const { return member_ + placeOf(slot, i) * group_.size; }
  WS_DEVICE bool has(int slot) const { return AllCached ? slot <= fullChunks_ : columnOf(slot, 0) < length_; }
  // Of a cached chunk.
  WS_DEVICE static bool isFull(int slot) { return AllCached && slot > 0; }

  // In bytes, which makes it one multiply-add.
  template <class Element>
  WS_DEVICE Element* addressOf(Element* row, int slot, int i) const {
    using Byte = std::conditional_t<std::is_const_v<Element>, const char, char>;
    const Offset apart = Offset(step_) * group_.size * uint32_t(sizeof(T));
    return reinterpret_cast<Element*>(reinterpret_cast<Byte*>(row + Offset(member_) * step_) +
                                      placeOf(slot, i) * apart);
  }

  WS_DEVICE void load(int slot, bool full, Loaded& loaded) const {
#pragma unroll
    for (int input = 0; input < Inputs; ++input) {
      // One access has none of the bank conflicts that single elements would.
      if (kAlone && length_ == N) {
        const auto whole = Pack<T, N>::load(inputs_[input]);
#pragma unroll
        for (int i = 0; i < N; ++i) loaded[input][i] = Pack<T, 1>::of({whole[i]});
        continue;
      }
#pragma unroll
      for (int i = 0; i < N; ++i) {
        loaded[input][i] = Pack<T, 1>::of({padding_});
        if (full || columnOf(slot, i) < length_)
          loaded[input][i] = Pack<T, 1>::load(addressOf(inputs_[input], slot, i));
      }
    }
  }

  WS_DEVICE OwnChunk widen(bool isCached, int slot, bool full, const Loaded& loaded) const {
    OwnChunk chunk{isCached, slot, columnOf(slot, 0), full};
#pragma unroll
    for (int input = 0; input < Inputs; ++input) {
#pragma unroll
      for (int i = 0; i < N; ++i) chunk.values[input][i] = convert<W>(loaded[input][i][0]);
    }
    return chunk;
  }

  RowGroup group_;
  uint32_t member_, length_, step_;
  int fullChunks_;
  T padding_;
  const T* inputs_[Inputs];
  Loaded cache_[kSlots];
};

}  // namespace warpstep::cuda
