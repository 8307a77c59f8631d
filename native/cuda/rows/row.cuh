// One row, shared by a group of threads that may pass over it several times.
//
// A thread's share is cut into chunks. A chunk is one pack, and thread t of the group takes packs t, t + threads, and
// so on; or, where packs do not suit, it is four elements that lie `threads` apart. The first chunks are loaded
// together and stay in registers. Those of a longer row are read again in every pass, mostly from L1 or L2.
#pragma once

#include "cuda/kernel/pack.cuh"
#include "cuda/kernel/reduce.cuh"

namespace warpstep::cuda {

WS_DEVICE void prefetchToL2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// A power of two of threads: part of a warp, or the whole block.
struct RowGroup {
  int size;

  WS_DEVICE int member() const { return threadIdx.x & (size - 1); }
  WS_DEVICE int indexInBlock() const { return threadIdx.x >> (__ffs(size) - 1); }
  WS_DEVICE int perBlock() const { return blockDim.x >> (__ffs(size) - 1); }
  WS_DEVICE int64_t indexInGrid() const { return int64_t(blockIdx.x) * perBlock() + indexInBlock(); }

  // Every thread of the block must call it.
  template <class State, class Combine = Plus>
  WS_DEVICE State reduce(State state, Combine combine = {}) const {
    return size > kWarp ? reduceBlock(state, combine) : reduceLanes(state, size, combine);
  }

  Grid gridFor(int64_t groups) const {
    const int threads = size > kWarp ? size : 4 * kWarp;
    return {divideUp(groups, threads / size), threads};
  }
};

// How a row lies in memory.
enum class Packing {
  // In whole, aligned packs.
  Whole,
  // It may start and end inside a pack. All its arrays start equally far into one.
  Ragged,
  // The same, but only the output's packs are aligned.
  Shifted,
  // In single elements, with a stride.
  Strided,
  // In shared memory, which is read again in every pass.
  Staged,
};

// How many chunks of each input a thread keeps in registers, unless the kernel says otherwise.
template <class T, int Inputs, Packing Packs>
constexpr int kUsualCache =
    Packs == Packing::Staged ? 1 : (Packs == Packing::Strided && sizeof(T) < 8 ? 6 : 4) / Inputs;

template <class T, int Inputs, Packing Packs, int Cached = kUsualCache<T, Inputs, Packs>>
class Row {
  static constexpr bool kShifted = Packs == Packing::Shifted, kRagged = Packs == Packing::Ragged || kShifted;
  static constexpr bool kStaged = Packs == Packing::Staged;
  // A chunk is kParts accesses of V elements.
  static constexpr int V = Packs == Packing::Strided || kStaged ? 1 : kPackLength<T>, kParts = V > 1 ? 1 : 4;

 public:
  using W = Wide<T>;
  static constexpr int N = kParts * V, kCachedChunks = Cached, kCachedElements = kCachedChunks * N;

  struct Chunk {
    // Which of the cached chunks it is, known at compile time, or kCachedChunks for any other.
    int slot;
    // Of values[.][0], counted from the start of the row's first pack.
    uint32_t at;
    // If not, some elements may lie outside the row, and hold the padding.
    bool isFull;
    W values[Inputs][N];
  };

  // `step` is the stride of a strided row's elements. A shifted row is cut into packs as `out` is.
  WS_DEVICE Row(RowGroup group, const T* const (&inputs)[Inputs], uint32_t length, uint32_t step, W padding,
                const T* out)
      : group_(group), step_(step), padding_(padding) {
    begin_ = kRagged && length > 0 ? reinterpret_cast<uintptr_t>(kShifted ? out : inputs[0]) / sizeof(T) % V : 0;
    end_ = begin_ + length;
#pragma unroll
    for (int input = 0; input < Inputs; ++input) inputs_[input] = inputs[input] - begin_;
    if constexpr (!kStaged) {
#pragma unroll
      for (int slot = 0; slot < kCachedChunks; ++slot) load(startOf(slot), cache_[slot]);
#pragma unroll
      for (int slot = 0; slot < kCachedChunks; ++slot) padEdges(startOf(slot), cache_[slot]);
    }
  }

  // Starts the chunks beyond the cached ones on their way from device memory, as many as L2 has room for.
  WS_DEVICE void prefetchRest() const {
    constexpr uint32_t kLine = 128 / sizeof(T), kMost = 256 * 1024 / sizeof(T) / Inputs;
#pragma unroll 1
    for (uint32_t at = kCachedElements * group_.size + group_.member() * kLine; at < min(end_, kMost);
         at += group_.size * kLine) {
#pragma unroll
      for (const T* input : inputs_) prefetchToL2(input + at);
    }
  }

  WS_DEVICE RowGroup group() const { return group_; }
  // How far apart a chunk's elements are in the row.
  WS_DEVICE uint32_t spacing() const { return V > 1 ? 1 : group_.size; }
  WS_DEVICE uint32_t columnOf(const Chunk& chunk, int i = 0) const { return chunk.at + i * spacing() - begin_; }
  WS_DEVICE bool has(const Chunk& chunk, int i) const { return chunk.isFull || columnOf(chunk, i) < end_ - begin_; }

  // Calls visit(chunk) for this thread's chunks, in order.
  template <class Visit>
  WS_DEVICE void forEach(Visit visit) const {
    if constexpr (kStaged)
      forEachStaged(visit);
    else
      forEachInGlobalMemory(visit);
  }

  // Writes the chunk's elements of an array that is laid out like the row.
  template <class Element>
  WS_DEVICE void store(Element* row, const Chunk& chunk, const W (&values)[N]) const {
    if constexpr (V > 1) {
      if (chunk.isFull) return Pack<Element, V>::of(values).store(row - begin_ + chunk.at);
    }
    storeEach(row, chunk, values);
  }

  // The same for a row of any alignment.
  template <class Element>
  WS_DEVICE void storeEach(Element* row, const Chunk& chunk, const W (&values)[N]) const {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (has(chunk, i)) row[offsetOf(columnOf(chunk, i))] = convert<Element>(values[i]);
    }
  }

  // Reads them from a dense array of T or W, aligned if the row is whole, or gives `absent` if there is no array.
  WS_DEVICE void loadColumns(const Dense& array, const Chunk& chunk, W absent, W (&values)[N]) const {
    const auto read = [&](const auto* columns) {
      if constexpr (V > 1) {
        using Columns = Pack<std::decay_t<decltype(*columns)>, V>;
        if (chunk.isFull) return Columns::template load<!kRagged>(columns + columnOf(chunk)).widen(values);
      }
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = has(chunk, i) ? convert<W>(columns[columnOf(chunk, i)]) : absent;
    };
    if (!array) {
#pragma unroll
      for (W& value : values) value = absent;
    } else if (kIsNarrowFloat<T> && array.dtype == dtypeOf<T>()) {
      read(array.as<T>());
    } else {
      read(array.as<W>());
    }
  }

 private:
  struct Loaded {
    Pack<T, V> parts[Inputs][kParts];
  };

  WS_DEVICE uint32_t startOf(uint32_t chunk) const { return group_.member() * V + chunk * N * group_.size; }
  WS_DEVICE uint64_t offsetOf(uint32_t at) const { return Packs == Packing::Strided ? uint64_t(at) * step_ : at; }
  WS_DEVICE bool isEdge(uint32_t at) const { return kRagged && (at < begin_ || at + V > end_); }

  template <class Visit>
  WS_DEVICE void forEachInGlobalMemory(Visit visit) const {
#pragma unroll
    for (int slot = 0; slot < kCachedChunks; ++slot) {
      if (startOf(slot) >= end_) return;
      visit(widen(slot, startOf(slot), cache_[slot]));
    }
    constexpr int kBatch = (V > 1 && !kShifted ? 4 : 2) / Inputs;
#pragma unroll 1
    for (uint32_t batch = kCachedChunks; startOf(batch) < end_; batch += kBatch) {
      Loaded loaded[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) load(startOf(batch + i), loaded[i]);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (startOf(batch + i) >= end_) return;
        padEdges(startOf(batch + i), loaded[i]);
        visit(widen(kCachedChunks, startOf(batch + i), loaded[i]));
      }
    }
  }

  template <class Visit>
  WS_DEVICE void forEachStaged(Visit visit) const {
    const auto visitAt = [&](uint32_t at, bool isFull) {
      Chunk chunk{kCachedChunks, at, isFull};
#pragma unroll
      for (int input = 0; input < Inputs; ++input) {
#pragma unroll
        for (int i = 0; i < N; ++i)
          chunk.values[input][i] = has(chunk, i) ? convert<W>(inputs_[input][columnOf(chunk, i)]) : padding_;
      }
      visit(chunk);
    };
    uint32_t at = group_.member();
#pragma unroll 1
    for (; at + (N - 1) * group_.size < end_; at += N * group_.size) visitAt(at, true);
    if (at < end_) visitAt(at, false);
  }

  WS_DEVICE void load(uint32_t start, Loaded& loaded) const {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const uint32_t at = start + part * group_.size;
#pragma unroll
      for (int input = 0; input < Inputs; ++input) {
        auto& pack = loaded.parts[input][part];
        if constexpr (kShifted) {
          pack = Pack<T, V>::template load<false>(inputs_[input] + at, isEdge(at) ? 0 : V);
        } else if constexpr (V > 1) {
          pack = Pack<T, V>::load(inputs_[input] + at, at < end_);
        } else {
          pack = Pack<T, 1>::of({padding_});
          if (at < end_) pack = Pack<T, 1>::load(inputs_[input] + offsetOf(at));
        }
      }
    }
  }

  // The first and last packs of a ragged row also hold its neighbours' elements. Shifted, they could reach outside the
  // allocation, so they are loaded only here, an element at a time.
  WS_DEVICE void padEdges(uint32_t at, Loaded& loaded) const {
    if constexpr (kRagged) {
      if (at >= end_ || !isEdge(at)) return;
#pragma unroll
      for (int input = 0; input < Inputs; ++input) {
        auto& pack = loaded.parts[input][0];
        W values[V];
#pragma unroll
        for (int i = 0; i < V; ++i) {
          values[i] = padding_;
          if (at + i - begin_ < end_ - begin_) values[i] = convert<W>(kShifted ? inputs_[input][at + i] : pack[i]);
        }
        pack = Pack<T, V>::of(values);
      }
    }
  }

  WS_DEVICE Chunk widen(int slot, uint32_t at, const Loaded& loaded) const {
    Chunk chunk{slot, at, V > 1 && !isEdge(at)};
#pragma unroll
    for (int input = 0; input < Inputs; ++input) {
#pragma unroll
      for (int i = 0; i < N; ++i) chunk.values[input][i] = convert<W>(loaded.parts[input][i / V][i % V]);
    }
    return chunk;
  }

  RowGroup group_;
  const T* inputs_[Inputs];
  uint32_t begin_, end_, step_;
  W padding_;
  Loaded cache_[kCachedChunks];
};

// The smallest group that keeps `elements` in registers, if one of up to `most` threads can.
template <class AnyRow>
RowGroup groupToCache(int64_t elements, int least, int most) {
  return RowGroup{powerOfTwoAtLeast(divideUp(elements, AnyRow::kCachedElements), least, most)};
}

}  // namespace warpstep::cuda
