// Batch norm in pieces, so that a collective fits between statistics and output. Tables that inner loops read
// (statistics and corrections) are float64 for float64 data and float32 otherwise.
#pragma once

#include <variant>

#include "core/dispatch.h"
#include "core/ops/op.h"
#include "math/batch_norm_steps.h"

namespace warpstep {

// One read of x.
struct BatchNormMoments {
  ChannelShape shape;
  Dense x;
  std::variant<TrainAlone, StoreMoments, StoreAverage> step;

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

struct BatchNormChannels {
  int64_t channels;
  std::variant<TrainTogether, Evaluate, TrainOnGiven, CorrectByGiven> step;

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

// One read and one write. `out` has the dtype of x.
struct BatchNormOutput {
  ChannelShape shape;
  Dense x;
  ChannelTable statistics;
  bool relu;
  Dense out;
  // Counted here, after every channel has read it for the cumulative average.
  Dense batches;
  // Optional. The residual is added before the ReLU, which the mask records.
  Dense residual = {}, mask = {};
  // Optional, and not with a residual: gets x normalised but not yet scaled, in the dtype of the statistics.
  Dense norm = {};

  template <class W>
  WS_INLINE ChannelMap<W> map(int64_t channel) const {
    return ChannelMap<W>::load(statistics, channel);
  }
  template <class W>
  WS_INLINE ChannelMap<W> normMap(int64_t channel) const {
    return {statistics.at<W>(channel, kMean), statistics.at<W>(channel, kInverseDeviation), 0};
  }
  WS_INLINE void countBatch() const {
    if (batches && statistics.get(0, kInverseCount) > 0) ++*batches.as<uint64_t>();
  }

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

// An upstream gradient that has yet to be formed: `first`, plus `second` if given, where `mask` (if given) passes it.
struct GradientMerge {
  Dense first, second, mask;

  WS_INLINE explicit operator bool() const { return bool(first); }
};

// Two reads. With a merge, dy is written instead of read. x has the dtype of dy, or the wide one.
struct BatchNormGradientSums {
  ChannelShape shape;
  Dense dy, x;
  bool relu;
  StoreGradients step;
  GradientMerge merge = {};

  template <class W>
  WS_INLINE ChannelMap<W> map(int64_t channel) const {
    return step.statistics ? ChannelMap<W>::load(step.statistics, channel) : ChannelMap<W>{};
  }

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

// Two reads and one write. dx has the dtype of dy.
struct BatchNormInputGradient {
  ChannelShape shape;
  Dense dy, x;
  bool relu;
  ChannelTable statistics, corrections;
  Dense dx;

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

// With no other rank to wait for, a pass is one op. All its tensors have one dtype.
struct BatchNormForwardAlone {
  TrainAlone step;
  BatchNormOutput output;

  BatchNormMoments moments() const { return {output.shape, output.x, step}; }
  void runOnCpu() const {
    moments().runOnCpu();
    output.runOnCpu();
  }
  void runOnCuda(cuda::Stream& stream) const;
};

struct BatchNormBackwardAlone {
  StoreGradients step;
  BatchNormInputGradient gradient;
  GradientMerge merge;

  BatchNormGradientSums sums() const { return {gradient.shape, gradient.dy, gradient.x, gradient.relu, step, merge}; }
  void runOnCpu() const {
    sums().runOnCpu();
    gradient.runOnCpu();
  }
  void runOnCuda(cuda::Stream& stream) const;
};

// Calls fn(Tag<T>, Tag<U>) for a float dtype and a second that is either the same or its wide one.
template <class Fn>
void dispatchWithWide(DType first, DType second, Fn&& fn) {
  dispatch(Floats{}, first, [&](auto tag) {
    if (first == second)
      fn(tag, tag);
    else
      fn(tag, Tag<Wide<WS_TYPE(tag)>>{});
  });
}

}  // namespace warpstep
