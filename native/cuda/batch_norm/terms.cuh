// What a thread adds up for each element: the moments going forward, and the gradient's sums going backward.
#pragma once

#include "core/ops/batch_norm.h"
#include "cuda/batch_norm/columns.cuh"
#include "cuda/batch_norm/finish.cuh"
#include "cuda/batch_norm/residual.cuh"
#include "math/fast.h"

namespace warpstep::cuda {

// What a thread has summed of one channel.
template <class W>
struct Tally {
  W first = 0, second = 0;
};

// Sums about a pivot cancel when that is far from the mean. So a thread starts from its own first element and then
// follows its running mean. Threads' sums are joined in float64.
template <class T>
struct MomentTerms {
  using W = Wide<T>;
  using Basis = W;
  // The unrolls are packs in flight for each thread, and kPlaneBlocks is blocks on a multiprocessor. Few threads walk
  // columns, so with one array to read each keeps twice the loads in flight.
  static constexpr int N = kPackLength<T>, kUnroll = 4, kMisalignedUnroll = 3, kColumnDepth = 2, kPlaneBlocks = 5;
  static constexpr bool kJoinTwice = std::is_same_v<T, double>;
  const T* x;

  bool isAligned(int64_t) const { return cuda::isAligned(x); }
  template <bool Aligned>
  WS_DEVICE Pack<T> load(int64_t first, int count) const {
    return Pack<T>::template load<Aligned>(x + first, count);
  }
  template <bool Whole>
  WS_DEVICE Pack<T> prepare(const Pack<T>& loaded, int64_t, int) const {
    return loaded;
  }
  WS_DEVICE Basis basis(int64_t, int64_t firstIndex) const { return finiteOr(convert<W>(x[firstIndex])); }
  WS_DEVICE static W pivotOf(Basis basis) { return basis; }
  WS_DEVICE void add(Tally<W>& tally, Basis pivot, const Pack<T>& pack, int j) const {
    const W distance = convert<W>(pack[j]) - pivot;
    tally.first += distance;
    tally.second += distance * distance;
  }
  // Squares that overflow float32 stay ∞, so that only a NaN in the data makes them NaN.
  WS_DEVICE static bool hasOverflowed(const Tally<W>& tally) {
    return std::is_same_v<W, float> && tally.second > 1e38f;
  }
  WS_DEVICE static void recentre(Tally<W>& tally, Basis& pivot, W count) {
    const W mean = finiteOr(pivot + tally.first * fast::reciprocal(count), pivot), step = mean - pivot;
    const W first = tally.first - count * step;
    tally = {first, hasOverflowed(tally) ? W(INFINITY) : tally.second - step * (tally.first + first)};
    pivot = mean;
  }
  WS_DEVICE static Partial partial(Tally<W> tally, W pivot, int64_t count) {
    return {{tally.first, hasOverflowed(tally) ? W(INFINITY) : tally.second}, double(count), pivot};
  }
};

template <class T, class X>
struct GradientTerms {
  using W = Wide<T>;
  using Basis = ChannelMap<W>;
  static constexpr int N = kPackLength<T>, kUnroll = sizeof(T) == sizeof(X) ? 4 : 2,
                       kMisalignedUnroll = sizeof(T) == sizeof(X) ? 3 : 2, kColumnDepth = 1, kPlaneBlocks = 4;
  static constexpr bool kJoinTwice = false;
  T* dy;
  const X* x;
  ChannelTable statistics;
  bool relu;

  struct Packs {
    Pack<T> dy;
    Pack<X, N> x;
  };
  bool isAligned(int64_t size) const { return cuda::isAligned(dy) && loadsAligned<N>(x, size); }
  template <bool Aligned>
  WS_DEVICE Packs load(int64_t first, int count) const {
    return {Pack<T>::template load<Aligned>(dy + first, count), Pack<X, N>::template load<Aligned>(x + first, count)};
  }
  template <bool Whole>
  WS_DEVICE Packs prepare(const Packs& loaded, int64_t, int) const {
    return loaded;
  }
  WS_DEVICE Basis basis(int64_t channel, int64_t) const {
    return statistics ? Basis::load(statistics, channel) : Basis{};
  }
  WS_DEVICE static W pivotOf(const Basis&) { return 0; }
  WS_DEVICE void add(Tally<W>& tally, const Basis& map, const Packs& packs, int j) const {
    const W value = convert<W>(packs.x[j]), gated = map.gate(convert<W>(packs.dy[j]), value, relu);
    tally.first += gated;
    tally.second += gated * (value - map.mean);
  }
  WS_DEVICE static void recentre(Tally<W>&, Basis&, W) {}
  WS_DEVICE static Partial partial(Tally<W> tally, W, int64_t) { return {{tally.first, tally.second}}; }
};

// Forms dy as it sums it, and stores it for the pass that follows.
template <class T>
struct MergedGradientTerms : GradientTerms<T, T> {
  using Base = GradientTerms<T, T>;
  using Base::N;
  static constexpr int kUnroll = 2, kMisalignedUnroll = 1, kColumnDepth = 2, kPlaneBlocks = 4;
  GradientMerge merge;

  struct Loaded {
    Pack<T> first, second, x;
    // A misaligned pack's bits lie in two bytes.
    uint8_t lowBits, highBits;
  };
  bool isAligned(int64_t size) const {
    return Base::isAligned(size) && cuda::isAligned(merge.first.data) && cuda::isAligned(merge.second.data);
  }
  template <bool Aligned>
  WS_DEVICE Loaded load(int64_t first, int count) const {
    const auto maskAt = [&](uint64_t index) -> uint8_t {
      return merge.mask && count > 0 ? merge.mask.as<uint8_t>()[index / N] : 0xff;
    };
    return {Pack<T>::template load<Aligned>(merge.first.as<T>() + first, count),
            Pack<T>::template load<Aligned>(merge.second.as<T>() + first, merge.second ? count : 0),
            Pack<T>::template load<Aligned>(this->x + first, count), maskAt(first),
            Aligned ? uint8_t(0) : maskAt(first + count - 1)};
  }
  // Whole says that the pack is aligned, and that `count` is N or 0.
  template <bool Whole>
  WS_DEVICE typename Base::Packs prepare(const Loaded& loaded, int64_t first, int count) const {
    const unsigned both = (loaded.lowBits & ((1u << N) - 1)) | unsigned(loaded.highBits) << N;
    const Pack<T> merged = mergePacks(loaded.first, loaded.second, Whole ? both : both >> uint64_t(first) % N);
    merged.template store<Whole>(this->dy + first, count);
    return {merged, loaded.x};
  }
};

}  // namespace warpstep::cuda
