// The work that batch norm does once per channel, in float64. Some steps take the result of a pass over the data.
#pragma once

#include <cfloat>

#include "math/batch_norm.h"

namespace warpstep {

// A layer's settings and state. Everything but `statistics` is optional.
struct Normalizer {
  ChannelTable weight, bias, runningMean, runningVariance;
  Dense batches;
  double eps;
  double momentum;  // negative for a cumulative average over `batches`
  ChannelTable statistics;

  // Returns the deviation.
  WS_INLINE double publish(int64_t channel, double mean, double variance, double inverseCount) const {
    const double deviation = sqrt(variance + eps), inverse = 1 / deviation;
    statistics.set(channel, kMean, mean);
    statistics.set(channel, kScale, weight.getOr(channel, 1) * inverse);
    statistics.set(channel, kShift, bias.getOr(channel, 0));
    statistics.set(channel, kInverseDeviation, inverse);
    statistics.set(channel, kInverseCount, inverseCount);
    return deviation;
  }

  // Blends a batch into the running statistics, unless they could not hold it: one NaN would stay in them for good.
  WS_INLINE void track(int64_t channel, double mean, double variance, bool hasVariance) const {
    const auto fits = [](const ChannelTable& running, double value) {
      return fabs(value) <= (running && running.dtype == DType::Float32 ? double(FLT_MAX) : DBL_MAX);
    };
    const bool cumulative = momentum < 0 && batches;
    if (!fits(runningMean, mean) || !fits(runningVariance, variance)) {
      // A cumulative average must start from a batch that it took in, or the initial values would stay part of it.
      // Counting this batch then brings the count back to 0.
      if (cumulative && *batches.as<int64_t>() == 0) *batches.as<int64_t>() = -1;
      return;
    }
    const double rate = cumulative ? 1 / (fmax(double(*batches.as<int64_t>()), 0.0) + 1) : momentum;
    const auto blend = [&](const ChannelTable& running, double value) {
      // A checkpoint may bring statistics that are not finite, which then start again from this batch.
      if (running && rate > 0)
        running.set(channel, 0, (1 - rate) * finiteOr(running.get(channel), value) + rate * value);
    };
    blend(runningMean, mean);
    if (hasVariance) blend(runningVariance, variance);
  }

  WS_INLINE void train(int64_t channel, Moments moments) const {
    const double inverseCount = moments.count > 0 ? 1 / moments.count : 0;
    publish(channel, moments.mean, moments.m2 * inverseCount, inverseCount);
    if (moments.count == 0 || !(runningMean || runningVariance)) return;
    track(channel, moments.mean, moments.m2 / fmax(moments.count - 1, 1.0), moments.count > 1);
  }
};

// ---- Steps that take a channel's moments.

struct TrainAlone {
  Normalizer layer;
  WS_INLINE void operator()(int64_t channel, Moments moments) const { layer.train(channel, moments); }
};

struct StoreMoments {
  ChannelTable out;
  WS_INLINE void operator()(int64_t channel, Moments moments) const {
    out.set(channel, kCount, moments.count);
    out.set(channel, kLocalMean, moments.mean);
    out.set(channel, kM2, moments.m2);
  }
};

// The mean, or with `centre` the mean squared distance from that.
struct StoreAverage {
  ChannelTable centre, out;
  WS_INLINE void operator()(int64_t channel, Moments moments) const {
    if (!centre || moments.count == 0) return out.set(channel, 0, moments.mean);
    const double gap = moments.mean - centre.get(channel);
    out.set(channel, 0, moments.m2 / moments.count + gap * gap);
  }
};

// ---- The step that takes a channel's gradient sums. Without `statistics` the input was already normalised.

struct StoreGradients {
  ChannelTable statistics, weightGrad, biasGrad, corrections;
  bool accumulate;

  WS_INLINE void operator()(int64_t channel, ChannelSums sums) const {
    const double inverse = statistics ? statistics.get(channel, kInverseDeviation) : 1;
    if (weightGrad) weightGrad.set(channel, 0, sums.second * inverse + (accumulate ? weightGrad.get(channel) : 0));
    if (biasGrad) biasGrad.set(channel, 0, sums.first + (accumulate ? biasGrad.get(channel) : 0));
    if (!corrections) return;
    const double share = statistics.get(channel, kInverseCount);
    corrections.set(channel, kOffset, share == 0 ? 0 : sums.first * share);
    corrections.set(channel, kTilt, share == 0 ? 0 : sums.second * share * inverse * inverse);
  }
};

// ---- Steps that need no pass over the data.

struct TrainTogether {
  Normalizer layer;
  int ranks;
  ChannelTable gathered;  // [ranks × kMomentRows, channels]
  // Set if the gather failed, in which case the running statistics must stay as they are.
  const int32_t* abandoned;

  WS_INLINE void operator()(int64_t channel) const {
    Moments all{};
    for (int row = 0; !*abandoned && row < ranks * kMomentRows; row += kMomentRows) {
      all = all.merged({gathered.get(channel, row + kCount), gathered.get(channel, row + kLocalMean),
                        gathered.get(channel, row + kM2)});
    }
    layer.train(channel, all);
  }
};

struct Evaluate {
  Normalizer layer;
  WS_INLINE void operator()(int64_t channel) const {
    layer.publish(channel, layer.runningMean.get(channel), layer.runningVariance.get(channel), 0);
  }
};

// mmcv's third stage. `count` is over all ranks.
struct TrainOnGiven {
  Normalizer layer;
  double count;
  ChannelTable mean, variance, deviation;

  WS_INLINE void operator()(int64_t channel) const {
    const double centre = mean.get(channel), spread = variance.get(channel);
    deviation.set(channel, 0, layer.publish(channel, centre, spread, 0));
    if (count == 0) return;
    layer.track(channel, centre, count > 1 ? spread * count / (count - 1) : spread, true);
  }
};

// mmcv's fifth stage, restated as the usual backward pass over an input that is already normalised.
struct CorrectByGiven {
  double count;
  ChannelTable weight, weightGrad, biasGrad, deviation, statistics, corrections;

  WS_INLINE void operator()(int64_t channel) const {
    statistics.set(channel, kMean, 0);
    statistics.set(channel, kScale, weight.getOr(channel, 1) / deviation.get(channel));
    statistics.set(channel, kShift, 0);
    corrections.set(channel, kOffset, biasGrad.get(channel) / count);
    corrections.set(channel, kTilt, weightGrad.get(channel) / count);
  }
};

}  // namespace warpstep
