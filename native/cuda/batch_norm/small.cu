// A small tensor's time goes on launches, so one rank does all of a pass in one kernel: a block sums a few channels,
// takes their steps, and reads them again from cache to write the result.
#include "core/ops/batch_norm.h"
#include "cuda/batch_norm/on_chip.h"
#include "cuda/kernel/divider.cuh"
#include "cuda/kernel/reduce.cuh"

namespace warpstep::cuda {
namespace {

constexpr int64_t kMostElements = 1 << 20, kMostPerThread = 16;
constexpr int kMostChannelsPerBlock = 8;

struct Split {
  // Neighbouring threads take neighbouring channels, as many as it takes to read runs.
  int channelShift;
  int channels, perChannel;
  Divider<int32_t> inner;

  explicit Split(const ChannelShape& shape)
      : channelShift(__builtin_ctz(powerOfTwoAtLeast(kMostChannelsPerBlock / shape.inner, 1, kMostChannelsPerBlock))),
        channels(int(shape.channels)),
        perChannel(int(shape.perChannel())),
        inner(shape.inner) {}

  static bool suits(const ChannelShape& shape) {
    return shape.size() > 0 && shape.size() <= kMostElements &&
           shape.perChannel() << Split(shape).channelShift <= kBlock * kMostPerThread;
  }
  Grid grid() const { return {divideUp(channels, 1 << channelShift)}; }

  WS_DEVICE int channel() const { return (blockIdx.x << channelShift) + (threadIdx.x & ((1 << channelShift) - 1)); }
  WS_DEVICE bool leads() const { return threadIdx.x >> channelShift == 0 && channel() < channels; }

  template <class Visit>
  WS_DEVICE void forEachOwn(Visit visit) const {
    if (channel() >= channels) return;
#pragma unroll 4
    for (int i = threadIdx.x >> channelShift; i < perChannel; i += kBlock >> channelShift) {
      const auto [slab, place] = inner(i);
      visit((slab * channels + channel()) * inner.divisor + place);
    }
  }

  // Valid in the threads that lead.
  WS_DEVICE ChannelSums reduce(ChannelSums sums) const {
    __shared__ double perWarp[kBlock / kWarp][kMostChannelsPerBlock][2];
    for (int distance = kWarp / 2; distance >> channelShift; distance /= 2) sums = sums + shuffleXor(sums, distance);
    const int lane = threadIdx.x % kWarp;
    if (lane >> channelShift == 0)
      perWarp[threadIdx.x / kWarp][lane][0] = sums.first, perWarp[threadIdx.x / kWarp][lane][1] = sums.second;
    __syncthreads();
    ChannelSums all;
    for (int warp = 0; leads() && warp < kBlock / kWarp; ++warp)
      all = all + ChannelSums{perWarp[warp][lane][0], perWarp[warp][lane][1]};
    return all;
  }
};

template <class T>
__global__ void __launch_bounds__(kBlock) forwardAtOnce(TrainAlone step, BatchNormOutput op, Split split) {
  using W = Wide<T>;
  awaitEarlierKernels();
  const T* x = op.x.as<T>();
  const int channel = min(split.channel(), split.channels - 1);
  const double pivot = finiteOr(convert<double>(x[channel * split.inner.divisor]));
  ChannelSums sums;
  split.forEachOwn([&](int index) {
    const double distance = convert<double>(x[index]) - pivot;
    sums = sums + ChannelSums{distance, distance * distance};
  });
  sums = split.reduce(sums);
  if (split.leads()) step(channel, Moments::from(sums, pivot, split.perChannel));
  __syncthreads();  // the statistics go through global memory
  const auto map = op.map<W>(channel);
  split.forEachOwn([&](int index) { op.out.as<T>()[index] = convert<T>(map.forward(convert<W>(x[index]), op.relu)); });
  if (blockIdx.x == 0 && threadIdx.x == 0) op.countBatch();
}

template <class T>
__global__ void __launch_bounds__(kBlock) backwardAtOnce(StoreGradients step, BatchNormInputGradient op, Split split) {
  using W = Wide<T>;
  awaitEarlierKernels();
  const T *dy = op.dy.as<T>(), *x = op.x.as<T>();
  const int channel = min(split.channel(), split.channels - 1);
  const auto map = ChannelMap<W>::load(op.statistics, channel);
  W first = 0, second = 0;
  split.forEachOwn([&](int index) {
    const W value = convert<W>(x[index]), gated = map.gate(convert<W>(dy[index]), value, op.relu);
    first += gated;
    second += gated * (value - map.mean);
  });
  const ChannelSums sums = split.reduce({first, second});
  if (split.leads()) step(channel, sums);
  __syncthreads();  // the corrections go through global memory
  const auto backward = ChannelBackward<W>::load(op.statistics, op.corrections, channel);
  split.forEachOwn([&](int index) {
    op.dx.as<T>()[index] = convert<T>(backward.backward(convert<W>(dy[index]), convert<W>(x[index]), op.relu));
  });
}

}  // namespace
}  // namespace warpstep::cuda

namespace warpstep {

void BatchNormForwardAlone::runOnCuda(cuda::Stream& stream) const {
  using namespace cuda;
  // A cumulative average reads the count of batches in every block, so the same launch must not advance it.
  const bool mayBeOneLaunch = step.layer.momentum >= 0;
  // float64 takes two passes to sum.
  if (!mayBeOneLaunch || !Split::suits(output.shape) || output.residual || output.x.dtype == DType::Float64) {
    if (mayBeOneLaunch && (launchOnChip(stream, *this) || launchResident(stream, *this))) return;
    moments().runOnCuda(stream);
    return output.runOnCuda(stream);
  }
  const Split split(output.shape);
  dispatch(NarrowFloats{}, output.x.dtype,
           [&](auto tag) { launch(stream, forwardAtOnce<WS_TYPE(tag)>, split.grid(), step, output, split); });
}

void BatchNormBackwardAlone::runOnCuda(cuda::Stream& stream) const {
  using namespace cuda;
  if (!Split::suits(gradient.shape) || merge) {
    if (launchOnChip(stream, *this) || launchResident(stream, *this)) return;
    sums().runOnCuda(stream);
    return gradient.runOnCuda(stream);
  }
  const Split split(gradient.shape);
  dispatch(Floats{}, gradient.dy.dtype,
           [&](auto tag) { launch(stream, backwardAtOnce<WS_TYPE(tag)>, split.grid(), step, gradient, split); });
}

}  // namespace warpstep
