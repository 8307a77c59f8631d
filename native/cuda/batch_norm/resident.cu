// One rank's forward and backward passes over planes, for channels small enough to stay in shared memory between their
// sums and their results. Forward then moves the tensor twice instead of three times, and backward three times, not
// five. See strips.cuh for how threads map to data.
#include <numeric>
#include <optional>

#include "cuda/batch_norm/on_chip.h"
#include "cuda/batch_norm/strips.cuh"
#include "cuda/kernel/cluster.cuh"

namespace warpstep::cuda::resident {
namespace {

template <class T>
WS_DEVICE double pivotFrom(T first) {
  return finiteOr(convert<double>(first));
}

// Stages the thread's packs, and returns their sums about the channels' first elements. In float32 it sums about the
// means of its first few packs, which no outlier can move so far that the sums cancel.
template <class T>
WS_DEVICE Sides<ChannelSums> momentsOfThread(const Place<T, 1>& place, Sides<T> firsts) {
  constexpr int N = kPackLength<T>, kSampled = 4;
  const int sampled = min(place.steps, kSampled);
  float totals[N] = {};
  place.template awaitStaged<Place<T, 1>::kDepth - kSampled>();
#pragma unroll 1
  for (int step = 0; step < sampled; ++step) {
    const auto pack = Pack<T>::load(place.staged(step));
#pragma unroll
    for (int j = 0; j < N; ++j) totals[j] += convert<float>(pack[j]);
  }
  const Sides<float> total = place.fold(totals), columns = place.columns();
  const Sides<float> mean{finiteOr(__fdividef(total.low, sampled * columns.low)),
                          finiteOr(__fdividef(total.high, sampled * columns.high))};
  float centres[N], distances[N] = {}, squares[N] = {};
#pragma unroll
  for (int j = 0; j < N; ++j) centres[j] = place.ofColumn(mean, j);
  place.stageEach([&](int step) {
    const auto pack = Pack<T>::load(place.staged(step));
#pragma unroll
    for (int j = 0; j < N; ++j) {
      const float distance = convert<float>(pack[j]) - centres[j];
      distances[j] += distance;
      squares[j] += distance * distance;
    }
  });
  const Sides<float> first = place.fold(distances), second = place.fold(squares);
  const Sides<double> pivots{pivotFrom(firsts.low), pivotFrom(firsts.high)};
  if (std::is_same_v<T, Half> || !(isinf(second.low) || isinf(second.high))) {
    return {ChannelSums{first.low, second.low}.moved(mean.low - pivots.low, place.steps * columns.low),
            ChannelSums{first.high, second.high}.moved(mean.high - pivots.high, place.steps * columns.high)};
  }
  // Squares can overflow float32 where the variance does not.
  Sides<ChannelSums> wide;
#pragma unroll 1
  for (int i = 0; i < place.steps * N; ++i) {
    const double distance = convert<double>(place.staged(i / N)[i % N]) - place.ofColumn(pivots, i % N);
    const ChannelSums term{distance, distance * distance};
    if (i % N < columns.low)
      wide.low = wide.low + term;
    else
      wide.high = wide.high + term;
  }
  return wide;
}

template <class T>
__global__ void __launch_bounds__(kMostThreads, 2) forwardResident(TrainAlone step, BatchNormOutput op, Strips strips) {
  constexpr int N = kPackLength<T>;
  __shared__ LocalTable<float, kStatisticsRows> statistics;
  __shared__ LocalTable<double, 1> weights, biases;
  const T* const x[] = {op.x.as<T>()};
  const Place<T, 1> place(strips, x);
  awaitEarlierKernels();
  place.startStaging();
  const int own = place.channel.low;
  const int64_t channel = place.inTensor(own);
  const Sides<T> firsts{x[0][channel * strips.inner], x[0][place.inTensor(place.channel.high) * strips.inner]};
  if (place.publishes()) {
    prefetch(step.layer.runningMean, channel);
    prefetch(step.layer.runningVariance, channel);
  }
  if (place.ownsChannel()) {
    weights.values[0][own] = step.layer.weight.getOr(channel, 1);
    biases.values[0][own] = step.layer.bias.getOr(channel, 0);
  }

  const ChannelSums sums = place.sumOverStrip(momentsOfThread(place, firsts));
  Moments moments{};
  if (place.ownsChannel()) {
    moments = Moments::from(sums, pivotFrom(firsts.low), double(op.shape.perChannel()));
    Normalizer{weights.table(), biases.table(), {}, {}, {}, step.layer.eps, 0, statistics.table()}.train(own, moments);
  }
  __syncthreads();
  if (!place.streams()) {
    if (!place.publishes()) return;
    step(channel, moments);
    if (channel == 0) op.countBatch();
    return;
  }

  ChannelMap<float> maps[N];
#pragma unroll
  for (int j = 0; j < N; ++j) maps[j] = ChannelMap<float>::load(statistics.table(), place.ofColumn(place.channel, j));
#pragma unroll 2
  for (int i = 0; i < place.steps; ++i) {
    const auto pack = Pack<T>::load(place.staged(i));
    float results[N];
#pragma unroll
    for (int j = 0; j < N; ++j) results[j] = maps[j].forward(convert<float>(pack[j]), op.relu);
    Pack<T>::of(results).store(op.out.as<T>() + place.indexOf(i));
  }
}

template <class T>
__global__ void __launch_bounds__(kMostThreads, 2)
    backwardResident(StoreGradients step, BatchNormInputGradient op, Strips strips) {
  constexpr int N = kPackLength<T>;
  __shared__ LocalTable<float, kStatisticsRows> statistics;
  __shared__ LocalTable<float, kCorrectionRows> corrections;
  const T* const inputs[] = {op.dy.as<T>(), op.x.as<T>()};
  const Place<T, 2> place(strips, inputs);
  awaitEarlierKernels();
  const int own = place.channel.low;
  const Sides<ChannelMap<float>> sides{ChannelMap<float>::load(op.statistics, place.inTensor(own)),
                                       ChannelMap<float>::load(op.statistics, place.inTensor(place.channel.high))};
  place.startStaging();
  if (place.ownsChannel()) {
#pragma unroll
    for (int row = 0; row < kStatisticsRows; ++row)
      statistics.values[row][own] = op.statistics.at<float>(place.inTensor(own), row);
  }
  ChannelMap<float> maps[N];
#pragma unroll
  for (int j = 0; j < N; ++j) maps[j] = place.ofColumn(sides, j);

  float gradients[N] = {}, products[N] = {};
  dispatchOnDevice(op.relu, [&](auto relu) {
    place.stageEach([&](int i) {
      const auto dy = Pack<T>::load(place.staged(i, 0)), x = Pack<T>::load(place.staged(i, 1));
#pragma unroll
      for (int j = 0; j < N; ++j) {
        const float value = convert<float>(x[j]), gated = maps[j].gate(convert<float>(dy[j]), value, relu.value);
        gradients[j] += gated;
        products[j] += gated * (value - maps[j].mean);
      }
    });
  });
  const Sides<float> first = place.fold(gradients), second = place.fold(products);
  const ChannelSums sums = place.sumOverStrip({{first.low, second.low}, {first.high, second.high}});
  if (place.ownsChannel()) StoreGradients{statistics.table(), {}, {}, corrections.table(), false}(own, sums);
  __syncthreads();
  if (!place.streams()) {
    if (place.publishes()) step(place.inTensor(own), sums);
    return;
  }

  ChannelBackward<float> backwards[N];
#pragma unroll
  for (int j = 0; j < N; ++j)
    backwards[j] =
        ChannelBackward<float>::load(statistics.table(), corrections.table(), place.ofColumn(place.channel, j));
  dispatchOnDevice(op.relu, [&](auto relu) {
#pragma unroll 1
    for (int i = 0; i < place.steps; ++i) {
      const auto dy = Pack<T>::load(place.staged(i, 0)), x = Pack<T>::load(place.staged(i, 1));
      float results[N];
#pragma unroll
      for (int j = 0; j < N; ++j)
        results[j] = backwards[j].backward(convert<float>(dy[j]), convert<float>(x[j]), relu.value);
      Pack<T>::of(results).store(op.dx.as<T>() + place.indexOf(i));
    }
  });
}

// Tuned on an H200. Four blocks share a multiprocessor, so that some move data while others wait for their sums.
// Joining a thread's sums costs as much as several packs, so few threads take many steps each.
constexpr int kStagedBytes = 50 * 1024, kStreamers = 160, kSteps = 8, kBlocksAheadPerMultiprocessor = 2;

// The last of `tensors` is the result, and the others are staged.
std::optional<Strips> cutIntoStrips(const Stream& stream, const ChannelShape& shape,
                                    std::initializer_list<Dense> tensors) {
  const Properties& gpu = stream.properties();
  const int elementBytes = sizeOf(tensors.begin()->dtype), n = kPackBytes / elementBytes,
            arrays = int(tensors.size()) - 1;
  const bool aligned = std::all_of(tensors.begin(), tensors.end(), [](Dense each) { return isAligned(each.data); });
  if (!aligned || elementBytes == 8 || shape.inner < n || shape.outer == 0) return std::nullopt;
  int64_t channels = n / std::gcd<int64_t>(shape.inner, n);
  while (channels * shape.inner < kWarp * n && channels < kMostChannels && shape.channels % (2 * channels) == 0)
    channels *= 2;
  const int64_t width = channels * shape.inner / n;
  if (shape.channels % channels != 0 || width > kMostThreads - kWarp) return std::nullopt;

  // With few rows of long planes, a block would spend its time on the sums' latency.
  if (shape.outer < 16 && shape.inner >= 1024 && shape.size() > 1 << 22) return std::nullopt;

  const int64_t rowBytes = arrays * width * kPackBytes;
  const int blocks = powerOfTwoAtLeast(divideUp(shape.outer * rowBytes, kStagedBytes), 1,
                                       std::min(mostClusterBlocks(stream), kLargestCluster));
  const int64_t rowsPerBlock = divideUp(shape.outer, blocks);
  // At least two blocks must fit a multiprocessor.
  if (rowsPerBlock * rowBytes > gpu.sharedBytesPerBlock * 4 / 9) return std::nullopt;
  return Strips{shape.channels * shape.inner,
                int(shape.outer),
                int(shape.inner),
                int(channels),
                int(width),
                blocks,
                int(rowsPerBlock),
                int(std::clamp<int64_t>(kStreamers / width, 1, divideUp(rowsPerBlock, kSteps))),
                int(divideUp(gpu.multiprocessors * kBlocksAheadPerMultiprocessor, blocks))};
}

template <class Step, class Op>
void launchStrips(Stream& stream, void (*kernel)(Step, Op, Strips), const Step& step, const Op& op,
                  const Strips& strips, int arrays) {
  const Grid grid{op.shape.channels / strips.channels * strips.blocks, strips.threads(),
                  sharedBytesFor(strips, arrays)};
  allowSharedBytes(stream, kernel, grid.sharedBytes);
  launchClusters(stream, kernel, grid, strips.blocks, step, op, strips);
}

}  // namespace
}  // namespace warpstep::cuda::resident

namespace warpstep::cuda {

bool launchResident(Stream& stream, const BatchNormForwardAlone& pass) {
  using namespace resident;
  const BatchNormOutput& op = pass.output;
  const auto strips = cutIntoStrips(stream, op.shape, {op.x, op.out});
  if (!strips || op.residual) return false;
  dispatch(NarrowFloats{}, op.x.dtype,
           [&](auto tag) { launchStrips(stream, forwardResident<WS_TYPE(tag)>, pass.step, op, *strips, 1); });
  return true;
}

bool launchResident(Stream& stream, const BatchNormBackwardAlone& pass) {
  using namespace resident;
  const BatchNormInputGradient& op = pass.gradient;
  const auto strips = cutIntoStrips(stream, op.shape, {op.dy, op.x, op.dx});
  if (!strips || pass.merge) return false;
  dispatch(NarrowFloats{}, op.x.dtype,
           [&](auto tag) { launchStrips(stream, backwardResident<WS_TYPE(tag)>, pass.step, op, *strips, 2); });
  return true;
}

}  // namespace warpstep::cuda
