// Adds up each channel's partial sums, and hands the result to its step.
#pragma once

#include "cuda/kernel/divider.cuh"
#include "cuda/kernel/reduce.cuh"
#include "math/batch_norm.h"

namespace warpstep::cuda {

struct Partials {
  ChannelSums* sums;
  ChannelShape shape;
  // A number for each channel, which another pass over the same tensor leaves alone.
  double* spare = nullptr;
};

template <class Step>
struct FinishMoments {
  ChannelShape shape;
  Dense x;
  const double* centres;
  Step step;

  WS_DEVICE double valueAt(int64_t index) const { return Floats::load<double>(x.data, x.dtype, index); }
  WS_DEVICE double pivotOf(int64_t channel) const {
    return finiteOr(centres ? centres[channel] : shape.outer > 0 ? valueAt(channel * shape.inner) : 0);
  }
  WS_DEVICE void operator()(int64_t channel, ChannelSums sums) const {
    step(channel, Moments::from(sums, pivotOf(channel), double(shape.perChannel())));
  }
};

template <class Finish>
WS_DEVICE ChannelSums withoutOverflow(const Finish&, ChannelSums sums) {
  return sums;
}

// A thread's float32 squares can overflow where the variance does not. Then the block sums its channel in float64.
// A NaN is left as it is, since a bad batch must not be slow.
template <class Step>
WS_DEVICE ChannelSums withoutOverflow(const FinishMoments<Step>& finish, ChannelSums sums) {
  if (!isinf(sums.second) || finish.x.dtype == DType::Float16 || finish.x.dtype == DType::Float64) return sums;
  const ChannelShape& shape = finish.shape;
  const double pivot = finish.pivotOf(blockIdx.x);
  ChannelSums wide;
#pragma unroll 1
  for (int64_t i = threadIdx.x; i < shape.perChannel(); i += blockDim.x) {
    const double distance =
        finish.valueAt((i / shape.inner * shape.channels + blockIdx.x) * shape.inner + i % shape.inner) - pivot;
    wide = wide + ChannelSums{distance, distance * distance};
  }
  return reduceBlock(wide);
}

// A block for each channel.
template <class Finish>
__global__ void __launch_bounds__(1024) finishChannels(Partials partials, Divider<int64_t> inner, Finish finish) {
  awaitEarlierKernels();
  const ChannelShape& shape = partials.shape;
  ChannelSums sums;
#pragma unroll 4
  for (int64_t i = threadIdx.x; i < shape.perChannel(); i += blockDim.x) {
    const auto [slab, place] = inner(i);
    sums = sums + partials.sums[(slab * shape.channels + blockIdx.x) * shape.inner + place];
  }
  sums = withoutOverflow(finish, reduceBlock(sums));
  if (threadIdx.x == 0) finish(blockIdx.x, sums);
}

template <class Finish>
void finishChannelsWith(Stream& stream, const Partials& partials, const Finish& finish) {
  const Grid grid{partials.shape.channels, powerOfTwoAtLeast(partials.shape.perChannel() / 4, kWarp, 1024)};
  launch(stream, finishChannels<Finish>, grid, partials, Divider<int64_t>(partials.shape.inner), finish);
}

struct StoreSums {
  ChannelSums* out;
  WS_DEVICE void operator()(int64_t index, ChannelSums sums) const { out[index] = sums; }
};

struct StoreCentre {
  double* out;
  WS_DEVICE void operator()(int64_t channel, Moments moments) const { out[channel] = moments.mean; }
};

}  // namespace warpstep::cuda
