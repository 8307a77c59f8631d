// What the kernels of max pooling compute, whatever the layout. A pack is one pixel of N channels or planes.
#pragma once

#include "core/ops/pooling.h"
#include "cuda/kernel/pack.cuh"

namespace warpstep::cuda {

// The usual windows have their loops unrolled: with a stride of 2, VGG's of side 2, and ResNet's of side 3 and
// padding 1. A Side of 0 stands for any other.
constexpr int kPoolStride = 2;

// For NCHW and an unrolled window. Returns false if a few rows of a plane outgrow shared memory.
bool poolPlanes(Stream& stream, const MaxPool& op, int side);

// The largest values so far, and their taps.
template <class T, int N, bool Paired = kIsNarrowFloat<T> && (N > 1)>
struct Leaders {
  Wide<T> best[N];
  int32_t taps[N];

  WS_DEVICE Leaders(const Pack<T, N>& pack, int32_t tap) {
    pack.widen(best);
#pragma unroll
    for (int32_t& each : taps) each = tap;
  }

  // The same, with taps counted from `firstTap`.
  WS_DEVICE Leaders from(int32_t firstTap) const {
    Leaders moved = *this;
#pragma unroll
    for (int32_t& tap : moved.taps) tap += firstTap;
    return moved;
  }

  WS_DEVICE void offer(const Leaders& later) {
#pragma unroll
    for (int j = 0; j < N; ++j) {
      if (MaxPool::beats(later.best[j], best[j])) best[j] = later.best[j], taps[j] = later.taps[j];
    }
  }

  WS_DEVICE Pack<T, N> values() const { return Pack<T, N>::of(best); }
};

// MaxPool::beats for two 16-bit floats at once, as a mask.
template <class T>
WS_DEVICE uint32_t beatsInPairs(uint32_t values, uint32_t best) {
  uint32_t greater = 0, nans = 0;
  if constexpr (std::is_same_v<T, Half>) {
    asm("set.gt.u32.f16x2 %0, %1, %2;" : "=r"(greater) : "r"(values), "r"(best));
    asm("set.nan.u32.f16x2 %0, %1, %1;" : "=r"(nans) : "r"(values));
  } else {
#if __CUDA_ARCH__ >= 900
    asm("set.gt.u32.bf16x2 %0, %1, %2;" : "=r"(greater) : "r"(values), "r"(best));
    asm("set.nan.u32.bf16x2 %0, %1, %1;" : "=r"(nans) : "r"(values));
#else
    const Pack<T, 2> a{{values}}, b{{best}};
    const auto beats = [&](int j) { return MaxPool::beats(convert<float>(a[j]), convert<float>(b[j])); };
    return (beats(0) ? 0xffff : 0) | (beats(1) ? 0xffff0000 : 0);
#endif
  }
  return greater | nans;
}

// 16-bit pooling is bound by instructions, so it keeps two values, or two taps, in each word.
template <class T, int N>
struct Leaders<T, N, true> {
  static constexpr uint32_t kBothHalves = 0x10001;
  Pack<T, N> best;
  Pack<uint16_t, N> taps;

  WS_DEVICE Leaders(const Pack<T, N>& pack, int32_t tap) : best(pack) {
#pragma unroll
    for (uint32_t& word : taps.words) word = tap * kBothHalves;
  }

  WS_DEVICE Leaders from(int32_t firstTap) const {
    Leaders moved = *this;
#pragma unroll
    for (uint32_t& word : moved.taps.words) word += firstTap * kBothHalves;
    return moved;
  }

  WS_DEVICE void offer(const Leaders& later) {
#pragma unroll
    for (int i = 0; i < best.kWords; ++i) {
      const uint32_t wins = beatsInPairs<T>(later.best.words[i], best.words[i]);
      best.words[i] = (later.best.words[i] & wins) | (best.words[i] & ~wins);
      taps.words[i] = (later.taps.words[i] & wins) | (taps.words[i] & ~wins);
    }
  }

  WS_DEVICE Pack<T, N> values() const { return best; }
};

// The gradient of a pooled pixel, and which taps won there.
template <class Gradients, class Winners>
struct Pooled {
  Gradients gradients;
  Winners winners;
};

// An unrolled window's gradient, for a square of 2 × 2 input pixels. They lie in the window of the same row and column
// and, if windows overlap, the three after it. load(down, across, exists) gives one of those as a Pooled, which may
// hold anything unless it exists, and store(down, across, sums) takes a pixel that is in the image.
template <class T, int N, int Side, class Load, class Store>
WS_DEVICE void unpoolSquare(const MaxPool& op, int32_t row, int32_t column, Load load, Store store) {
  constexpr int kPadding = Side - kPoolStride, kWindows = (Side - 1) * (Side - 1);
  decltype(load(0, 0, true)) windows[kWindows];
  bool exists[kWindows];
#pragma unroll
  for (int i = 0; i < kWindows; ++i) {
    // With padding, every square has a window of its own.
    const bool hasRow = (kPadding > 0 && i / 2 == 0) || row + i / 2 < op.rows.output;
    const bool hasColumn = (kPadding > 0 && i % 2 == 0) || column + i % 2 < op.columns.output;
    exists[i] = hasRow && hasColumn;
    windows[i] = load(i / 2, i % 2, exists[i]);
  }
#pragma unroll
  for (int pixel = 0; pixel < 4; ++pixel) {
    const int down = pixel / 2, across = pixel % 2;
    Wide<T> sums[N] = {};
#pragma unroll
    for (int i = 0; i < kWindows; ++i) {
      const int tapRow = down + kPadding - i / 2 * kPoolStride, tapColumn = across + kPadding - i % 2 * kPoolStride;
      if (tapRow < 0 || tapColumn < 0) continue;
#pragma unroll
      for (int j = 0; j < N; ++j) {
        if (exists[i] & (windows[i].winners[j] == tapRow * Side + tapColumn))
          sums[j] += convert<Wide<T>>(windows[i].gradients[j]);
      }
    }
    if ((down == 0 || row * kPoolStride + 1 < op.rows.input) &&
        (across == 0 || column * kPoolStride + 1 < op.columns.input))
      store(down, across, sums);
  }
}

}  // namespace warpstep::cuda
