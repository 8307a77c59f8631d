// Adds up each channel's partial sums, and hands the result to its step.
#pragma once

#include "cuda/kernel/divider.cuh"
#include "cuda/kernel/reduce.cuh"
#include "math/batch_norm_steps.h"

namespace warpstep::cuda {

// The sums of `count` values of one channel, about a pivot. The gradient's sums have a pivot of 0.
struct alignas(16) Partial {
  ChannelSums sums;
  double count = 0, pivot = 0;

  // Squares that have overflowed stay ∞.
  WS_DEVICE Partial about(double other) const {
    if (other == pivot || count == 0) return {sums, count, other};
    const ChannelSums moved = sums.moved(pivot - other, count);
    return {{moved.first, isinf(sums.second) ? sums.second : moved.second}, count, other};
  }
  // Both have the same pivot.
  WS_DEVICE Partial operator+(const Partial& other) const { return {sums + other.sums, count + other.count, pivot}; }
};

// Returns join(pivot), which adds partials about a pivot. Those sums cancel if the pivot is an outlier. float64 data
// has no digits to spare for that, so with `twice` they are added again about the mean.
template <class Join>
WS_DEVICE Partial joinPartials(double pivot, bool twice, Join join) {
#pragma unroll 1
  for (;; twice = false) {
    const Partial all = join(pivot);
    if (!twice) return all;
    pivot = finiteOr(pivot + all.sums.first / all.count, pivot);
  }
}

struct Partials {
  Partial* data;
  ChannelShape shape;
  bool joinTwice;
};

template <class Step>
struct FinishMoments {
  ChannelShape shape;
  Dense x;
  Step step;

  // A thread's float32 squares can overflow where the variance does not. Then the block sums its channel in float64.
  // A NaN is left as it is, since a bad batch must not be slow.
  WS_DEVICE ChannelSums withoutOverflow(int64_t channel, const Partial& all) const {
    if (!isinf(all.sums.second) || x.dtype == DType::Float16 || x.dtype == DType::Float64) return all.sums;
    ChannelSums wide;
#pragma unroll 1
    for (int64_t i = threadIdx.x; i < shape.perChannel(); i += blockDim.x) {
      const int64_t index = (i / shape.inner * shape.channels + channel) * shape.inner + i % shape.inner;
      const double distance = Floats::load<double>(x.data, x.dtype, index) - all.pivot;
      wide = wide + ChannelSums{distance, distance * distance};
    }
    return reduceBlock(wide);
  }
  WS_DEVICE void operator()(int64_t channel, const Partial& all) const {
    const ChannelSums sums = withoutOverflow(channel, all);
    if (threadIdx.x == 0) step(channel, Moments::from(sums, all.pivot, all.count));
  }
};

struct FinishGradients {
  StoreGradients step;
  WS_DEVICE void operator()(int64_t channel, const Partial& all) const {
    if (threadIdx.x == 0) step(channel, all.sums);
  }
};

struct StorePartial {
  Partial* out;
  WS_DEVICE void operator()(int64_t index, const Partial& all) const {
    if (threadIdx.x == 0) out[index] = all;
  }
};

// A block for each channel, all of whose threads call `finish`.
template <class Finish>
__global__ void __launch_bounds__(1024) finishChannels(Partials partials, Divider<int64_t> inner, Finish finish) {
  awaitEarlierKernels();
  const ChannelShape& shape = partials.shape;
  const Partial* own = partials.data + blockIdx.x * shape.inner;
  finish(blockIdx.x, joinPartials(shape.outer > 0 ? own->pivot : 0, partials.joinTwice, [&](double pivot) {
           Partial sum{{}, 0, pivot};
#pragma unroll 2
           for (int64_t i = threadIdx.x; i < shape.perChannel(); i += blockDim.x) {
             const auto [slab, place] = inner(i);
             const Partial partial = own[slab * shape.channels * shape.inner + place];
             sum = sum + partial.about(pivot);
           }
           return reduceBlock(sum);
         }));
}

template <class Finish>
void finishChannelsWith(Stream& stream, const Partials& partials, const Finish& finish) {
  const Grid grid{partials.shape.channels, powerOfTwoAtLeast(partials.shape.perChannel() / 4, kWarp, 1024)};
  launch(stream, finishChannels<Finish>, grid, partials, Divider<int64_t>(partials.shape.inner), finish);
}

}  // namespace warpstep::cuda
