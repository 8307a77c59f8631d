// Batch norm's per-element formulas, and the table of per-channel values that they read.
#pragma once

#include "math/operand.h"

namespace warpstep {

// Any dense layout is [outer, channels, inner]: NCHW has inner = H × W, and channels-last has inner = 1.
struct ChannelShape {
  int64_t outer, channels, inner;

  WS_INLINE int64_t perChannel() const { return outer * inner; }
  WS_INLINE int64_t size() const { return outer * channels * inner; }
};

// A float32 or float64 array of [rows, channels], or of [channels] with row 0 alone.
struct ChannelTable : Dense {
  int64_t channels;

  WS_INLINE double get(int64_t channel, int row = 0) const {
    return WideFloats::load<double>(data, dtype, row * channels + channel);
  }
  WS_INLINE double getOr(int64_t channel, double absent) const { return data ? get(channel) : absent; }
  WS_INLINE void set(int64_t channel, int row, double value) const {
    WideFloats::store(data, dtype, row * channels + channel, value);
  }
  // For inner loops, which know the dtype.
  template <class W>
  WS_INLINE W at(int64_t channel, int row) const {
    return as<W>()[row * channels + channel];
  }
};

// What forward keeps for backward. kInverseCount is 0 where the statistics do not depend on the input.
enum StatisticsRow { kMean, kScale, kShift, kInverseDeviation, kInverseCount, kStatisticsRows };
// What the statistics take out of the gradient: mean(dy), and mean(dy (x - mean)) / variance. Both add across ranks.
enum CorrectionRow { kOffset, kTilt, kCorrectionRows };
// One rank's share of a channel, in float64. M2 is the sum of squared distances from the mean.
enum MomentRow { kCount, kLocalMean, kM2, kMomentRows };

// NaN passes, so that it shows in the loss.
template <class W>
WS_INLINE bool passesRelu(W y) {
  return !(y <= 0);
}

template <class W>
WS_INLINE W rectifyIf(W y, bool relu) {
  return !relu | passesRelu(y) ? y : W(0);
}

// A ReLU mask has a byte for each 16 bytes of the tensor, in memory order, whose low bits are its elements'.
constexpr int kBytesPerMaskByte = 16;
template <class T>
constexpr int kMaskBits = kBytesPerMaskByte / sizeof(T);

template <class W>
struct ChannelMap {
  W mean = 0, scale = 1, shift = 0;

  WS_INLINE static ChannelMap load(const ChannelTable& statistics, int64_t channel) {
    return {statistics.at<W>(channel, kMean), statistics.at<W>(channel, kScale), statistics.at<W>(channel, kShift)};
  }

  // Subtracting the mean first, not folding it into the shift, keeps the digits of data that lies far from 0.
  WS_INLINE W affine(W x) const {
#ifdef __CUDA_ARCH__
    return fma(x - mean, scale, shift);
#else
    return (x - mean) * scale + shift;
#endif
  }
  WS_INLINE W forward(W x, bool relu) const { return rectifyIf(affine(x), relu); }
  // The gradient before the ReLU, whose mask is recomputed rather than stored.
  WS_INLINE W gate(W dy, W x, bool relu) const { return !relu | passesRelu(affine(x)) ? dy : W(0); }
};

template <class W>
struct ChannelBackward : ChannelMap<W> {
  W offset, tilt;

  WS_INLINE static ChannelBackward load(const ChannelTable& statistics, const ChannelTable& corrections,
                                        int64_t channel) {
    return {ChannelMap<W>::load(statistics, channel), corrections.at<W>(channel, kOffset),
            corrections.at<W>(channel, kTilt)};
  }

  WS_INLINE W backward(W dy, W x, bool relu) const {
    // In evaluation there is no tilt, and x must not matter even if it is infinite.
    const W centred = tilt == 0 ? W(0) : x - this->mean;
    return this->scale * (this->gate(dy, x, relu) - offset - tilt * centred);
  }
};

// Σ d and Σ d², with d = x - pivot, going forward; Σ dy and Σ dy (x - mean) going backward. Pivots are kept finite,
// or a mean of ∞ would be NaN.
struct ChannelSums {
  double first = 0, second = 0;

  WS_INLINE ChannelSums operator+(ChannelSums other) const { return {first + other.first, second + other.second}; }
  // The same `count` values' sums about a pivot that is lower by `distance`.
  WS_INLINE ChannelSums moved(double distance, double count) const {
    return {first + count * distance, second + distance * (2 * first + count * distance)};
  }
};

struct Moments {
  double count, mean, m2;

  WS_INLINE static Moments from(ChannelSums sums, double pivot, double count) {
    if (count == 0) return {0, 0, 0};
    const double shift = sums.first / count, m2 = sums.second - sums.first * shift;
    return {count, pivot + shift, m2 < 0 ? 0 : m2};
  }

  // Chan, Golub and LeVeque's rule.
  WS_INLINE Moments merged(Moments other) const {
    if (other.count == 0) return *this;
    if (count == 0) return other;
    const double total = count + other.count, gap = other.mean - mean, share = other.count / total;
    return {total, mean + gap * share, m2 + other.m2 + gap * gap * count * share};
  }
};

}  // namespace warpstep
