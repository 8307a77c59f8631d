// One rank's forward and backward passes over 16-bit channels-last tensors, a launch each. See on_chip.cuh for how
// threads map to data.
#include "cuda/batch_norm/on_chip.h"

#include <optional>

#include "cuda/batch_norm/on_chip.cuh"
#include "cuda/batch_norm/residual.cuh"
#include "cuda/batch_norm/terms.cuh"

namespace warpstep::cuda::on_chip {
namespace {

// Enough loads in flight to keep the bus busy, for a slot of so many arrays.
WS_INLINE constexpr int depthFor(int arrays) { return arrays == 1 ? 9 : arrays == 2 ? 6 : 4; }

// A block whose moments are beyond these could overflow float32 when they are joined.
constexpr float kLargestMean = 1e12f, kLargestM2 = 1e30f;
// Brings any finite bfloat16 within those limits, exactly.
constexpr float kShrink = 0x1p-80f;

struct Workspace {
  // [splits, channels] for each of two attempts.
  float2* partials;
  // A flag for each block.
  int* outOfRange;
};

// How many rows the block `split` has.
struct RowCounts {
  int levels, whole, rest;

  WS_DEVICE explicit RowCounts(const Tiling& tiling) : levels(tiling.levels()) {
    whole = tiling.rows / (tiling.splits * levels) * levels;
    rest = tiling.rows - whole * tiling.splits;
  }
  WS_DEVICE float operator()(int split) const { return float(whole + min(max(rest - split * levels, 0), levels)); }
};

// The block's mean and M2 of each column, times `scales`. A thread sums about its own running mean, and the block about
// its first thread's, so no sum cancels.
template <class T, class Pipe>
WS_DEVICE float2 momentsOfBlock(const Place& place, Shared& shared, const Pipe& ring, const T* x,
                                const float (&scales)[N]) {
  float pivots[N] = {};
  Tally<float> tallies[N];
  const auto recentre = [&](int count) {
#pragma unroll
    for (int j = 0; j < N; ++j) MomentTerms<T>::recentre(tallies[j], pivots[j], float(count));
  };
  ring.sweepDown([&](char* slot, int64_t index) { Pipe::fetch(slot, 0, x + index); },
                 [&](char* slot, int64_t, int step) {
                   const auto pack = Pack<T>::load(Pipe::template packIn<T>(slot, 0));
                   if (step == 0) {
#pragma unroll
                     for (int j = 0; j < N; ++j) pivots[j] = finiteOr(convert<float>(pack[j]) * scales[j]);
                   }
#pragma unroll
                   for (int j = 0; j < N; ++j) {
                     const float distance = fmaf(convert<float>(pack[j]), scales[j], -pivots[j]);
                     tallies[j].first += distance;
                     tallies[j].second += distance * distance;
                   }
                   if (step % 16 == 3) recentre(step + 1);
                 });
  float* common = shared.statistics;
  if (place.streams()) recentre(place.steps);
  if (threadIdx.x < 1 << place.tiling.packShift) {
#pragma unroll
    for (int j = 0; j < N; ++j) common[place.column + j] = pivots[j];
  }
  __syncthreads();
  float2 sums[N];
#pragma unroll
  for (int j = 0; j < N; ++j) {
    const float gap = pivots[j] - common[place.column + j], moved = float(place.steps) * gap;
    sums[j] = {tallies[j].first + moved, tallies[j].second + gap * (2 * tallies[j].first + moved)};
  }
  const float2 total = sumOverBlock(place, shared, sums);
  if (!place.ownsColumn()) return {};
  const float shift = total.x / RowCounts(place.tiling)(place.split), m2 = total.y - total.x * shift;
  return {common[place.ownColumn()] + shift, m2 < 0 ? 0 : m2};
}

template <class T, bool Adds>
__global__ void __launch_bounds__(kThreads, 1)
    forwardOnChip(TrainAlone step, BatchNormOutput op, Tiling tiling, Workspace workspace) {
  __shared__ Shared shared;
  awaitEarlierKernels();
  using Pipe = Ring<depthFor(1 + Adds)>;
  const Place place(tiling);
  Pipe ring(place);
  const T* x = op.x.as<T>();
  const int column = place.ownColumn();
  if (place.ownsColumn()) {
    shared.affine[0][column] = step.layer.weight.getOr(place.ownChannel(), 1);
    shared.affine[1][column] = step.layer.bias.getOr(place.ownChannel(), 0);
    prefetch(step.layer.runningMean, place.ownChannel());
    prefetch(step.layer.runningVariance, place.ownChannel());
  }
  const auto fetchAgain = [&](char* slot, int64_t index, bool kept) {
    if (!kept) Pipe::fetch(slot, 0, x + index);
    if (Adds) Pipe::fetch(slot, 1, op.residual.as<T>() + index);
  };

  // bfloat16's squares can overflow float32 where the variance is still of use. Then the whole grid sums once more,
  // with those channels scaled down.
  Moments moments{};
  float scales[N], ownScale = 1;
#pragma unroll
  for (float& scale : scales) scale = 1;
  const RowCounts rowsOf(tiling);
#pragma unroll 1
  for (int attempt = 0;; ++attempt) {
    float2* partials = workspace.partials + attempt * tiling.splits * tiling.channels;
    const float2 own = momentsOfBlock(place, shared, ring, x, scales);
    if (place.ownsColumn()) partials[place.split * tiling.channels + place.ownChannel()] = own;
    ring.turn(fetchAgain);
    const bool mayRetry = std::is_same_v<T, BFloat16> && attempt == 0;
    if (mayRetry) {
      const int outOfRange = __syncthreads_or(!(fabsf(own.x) < kLargestMean && own.y < kLargestM2));
      if (threadIdx.x == 0) workspace.outOfRange[blockIdx.x] = outOfRange;
    }
    cooperative_groups::this_grid().sync();

    const bool flagged = mayRetry && threadIdx.x < gridDim.x && __ldcg(workspace.outOfRange + threadIdx.x);
    const float pivot = place.ownsColumn() ? finiteOr(__ldcg(partials + place.ownChannel()).x) : 0;
    const float2 sums = sumOverTile(place, shared, partials, [&](int split, float2 block, float2 first) {
      const float gap = block.x - finiteOr(first.x), moved = rowsOf(split) * gap;
      return float2{moved, block.y + moved * gap};
    });
    if (place.ownsColumn()) {
      moments = Moments::from({sums.x, sums.y}, pivot, tiling.rows);
      if (ownScale != 1) moments = {moments.count, moments.mean / kShrink, moments.m2 / kShrink / kShrink};
      ownScale = isfinite(sums.y) ? 1 : kShrink;
      shared.corrections[column] = ownScale;
      Normalizer local{
          Shared::tableOf(shared.affine[0]), Shared::tableOf(shared.affine[1]), {}, {}, {}, step.layer.eps, 0,
          Shared::tableOf(shared.statistics)};
      local.train(column, moments);
    }
    if (!__syncthreads_or(flagged)) break;
    __pipeline_wait_prior(0);
#pragma unroll
    for (int j = 0; j < N; ++j) scales[j] = shared.corrections[place.column + j];
  }

  if (!place.streams()) {
    if (place.split == 0 && place.ownsColumn()) step(place.ownChannel(), moments);
    if (blockIdx.x == 0 && column == 0) op.countBatch();
    return;
  }
  ChannelMap<float> maps[N];
#pragma unroll
  for (int j = 0; j < N; ++j) maps[j] = ChannelMap<float>::load(Shared::tableOf(shared.statistics), place.column + j);
  ring.sweepUp(op.out.as<T>(), fetchAgain, [&](char* slot, int64_t index) {
    const auto pack = Pack<T>::load(Pipe::template packIn<T>(slot, 0));
    const auto residual = Pack<T>::load(Pipe::template packIn<T>(slot, 1), Adds ? N : 0);
    float results[N];
#pragma unroll
    for (int j = 0; j < N; ++j) {
      results[j] = maps[j].affine(convert<float>(pack[j]));
      if (Adds) results[j] += convert<float>(residual[j]);
    }
    const uint8_t bits = activatePack(results, op.relu);
    if (Adds && op.mask) op.mask.as<uint8_t>()[uint64_t(index) / N] = bits;
    return Pack<T>::of(results);
  });
}

// With Merges, a slot has a third array and then a word of the mask for each thread. The merged gradient takes the
// place of its first term.
constexpr int kMaskBytes = kStreamers * sizeof(uint32_t);

template <class T, bool Merges>
__global__ void __launch_bounds__(kThreads, 1) backwardOnChip(StoreGradients step, BatchNormInputGradient op,
                                                              GradientMerge merge, Tiling tiling, float2* partials) {
  __shared__ Shared shared;
  awaitEarlierKernels();
  using Pipe = Ring<depthFor(2 + Merges)>;
  const Place place(tiling);
  Pipe ring(place);
  T* dy = op.dy.as<T>();
  const T* x = op.x.as<T>();
  const ChannelTable statistics = Shared::tableOf(shared.statistics), corrections = Shared::tableOf(shared.corrections);
  if (place.ownsColumn()) {
#pragma unroll
    for (int row = 0; row < kStatisticsRows; ++row)
      shared.statistics[row * kMostColumns + place.ownColumn()] = op.statistics.at<float>(place.ownChannel(), row);
  }
  ChannelMap<float> maps[N];
#pragma unroll
  for (int j = 0; j < N; ++j)
    maps[j] = ChannelMap<float>::load(op.statistics, place.tile * tiling.width() + place.column + j);

  // cp.async moves at least 4 bytes, so a thread fetches the word that holds its byte.
  const auto maskWordIn = [](char* slot) {
    return slot + 3 * kArrayBytes - threadIdx.x * (kPackBytes - sizeof(uint32_t));
  };
  float2 sums[N] = {};
  ring.sweepDown(
      [&](char* slot, int64_t index) {
        Pipe::fetch(slot, 0, (Merges ? merge.first.as<T>() : dy) + index);
        Pipe::fetch(slot, 1, x + index);
        if (Merges && merge.second) Pipe::fetch(slot, 2, merge.second.as<T>() + index);
        if (Merges && merge.mask)
          __pipeline_memcpy_async(maskWordIn(slot), merge.mask.as<uint32_t>() + uint64_t(index) / N / 4,
                                  sizeof(uint32_t));
      },
      [&](char* slot, int64_t index, int) {
        auto upstream = Pack<T>::load(Pipe::template packIn<T>(slot, 0));
        const auto values = Pack<T>::load(Pipe::template packIn<T>(slot, 1));
        if (Merges) {
          const unsigned bits = merge.mask ? uint8_t(maskWordIn(slot)[uint64_t(index) / N % 4]) : 0xff;
          upstream = mergePacks(upstream, Pack<T>::load(Pipe::template packIn<T>(slot, 2), merge.second ? N : 0), bits);
          upstream.store(dy + index);
          upstream.storeShared(Pipe::template packIn<T>(slot, 0));
        }
#pragma unroll
        for (int j = 0; j < N; ++j) {
          const float value = convert<float>(values[j]),
                      gated = maps[j].gate(convert<float>(upstream[j]), value, op.relu);
          sums[j].x += gated;
          sums[j].y += gated * (value - maps[j].mean);
        }
      });
  const float2 own = sumOverBlock(place, shared, sums);
  if (place.ownsColumn()) partials[place.split * tiling.channels + place.ownChannel()] = own;
  const auto fetchAgain = [&](char* slot, int64_t index, bool kept) {
    if (kept) return;
    Pipe::fetch(slot, 0, dy + index);
    Pipe::fetch(slot, 1, x + index);
  };
  ring.turn(fetchAgain);
  cooperative_groups::this_grid().sync();

  const float2 total = sumOverTile(place, shared, partials, [](int, float2 block, float2) { return block; });
  if (place.ownsColumn()) StoreGradients{statistics, {}, {}, corrections, false}(place.ownColumn(), {total.x, total.y});
  __syncthreads();
  if (!place.streams()) {
    if (place.split == 0 && place.ownsColumn()) step(place.ownChannel(), {total.x, total.y});
    return;
  }
  ChannelBackward<float> backwards[N];
#pragma unroll
  for (int j = 0; j < N; ++j) backwards[j] = ChannelBackward<float>::load(statistics, corrections, place.column + j);
  ring.sweepUp(op.dx.as<T>(), fetchAgain, [&](char* slot, int64_t index) {
    const auto upstream = Pack<T>::load(Pipe::template packIn<T>(slot, 0));
    const auto values = Pack<T>::load(Pipe::template packIn<T>(slot, 1));
    float results[N];
#pragma unroll
    for (int j = 0; j < N; ++j)
      results[j] = backwards[j].backward(convert<float>(upstream[j]), convert<float>(values[j]), op.relu);
    return Pack<T>::of(results);
  });
}

// Few enough rows for a thread that its float32 sums stay accurate.
constexpr int64_t kMostSteps = 512;

std::optional<Tiling> tile(const Stream& stream, const ChannelShape& shape, std::initializer_list<Dense> tensors,
                           int arrays) {
  const Properties& gpu = stream.properties();
  const bool aligned = std::all_of(tensors.begin(), tensors.end(), [](Dense each) { return isAligned(each.data); });
  if (!aligned || shape.inner != 1 || shape.outer > 1 << 30 || sizeOf(tensors.begin()->dtype) != 2) return std::nullopt;
  // Every block adds up its tile's partials, which grow with the square of the tile's width.
  const int64_t width = shape.channels % 128 == 0 && shape.channels > 128 ? 128 : shape.channels == 32 ? 32 : 64;
  const int64_t tiles = shape.channels / width,
                most = std::min(gpu.multiprocessors, kThreads) / std::max<int64_t>(tiles, 1);
  if (shape.channels % width != 0 || most * tiles * 8 < gpu.multiprocessors * 7) return std::nullopt;
  const int slotBytes = arrays * kArrayBytes + (arrays == 3 ? kMaskBytes : 0);
  Tiling tiling{int32_t(shape.outer),
                int32_t(shape.channels),
                __builtin_ctz(width / N),
                int(tiles),
                0,
                mostDynamicSharedBytes(stream, sizeof(Shared)) / slotBytes,
                slotBytes};
  // Every streaming thread gets a row.
  tiling.splits = int(std::min<int64_t>(most, shape.outer / tiling.levels()));
  if (tiling.splits == 0 || tiling.slots < depthFor(arrays) ||
      shape.outer > kMostSteps * tiling.splits * tiling.levels())
    return std::nullopt;
  tiling.pinned = tiling.slots - depthFor(arrays);
  return tiling;
}

template <class... Parameters, class... Arguments>
bool launchCooperatively(Stream& stream, void (*kernel)(Parameters...), const Tiling& tiling,
                         const Arguments&... arguments) {
  const int sharedBytes = tiling.slots * tiling.slotBytes;
  allowSharedBytes(stream, kernel, sharedBytes, sizeof(Shared));
  cudaLaunchAttribute together{};
  together.id = cudaLaunchAttributeCooperative;
  together.val.cooperative = 1;
  const cudaLaunchConfig_t config{dim3(tiling.blocks()), dim3(kThreads), size_t(sharedBytes),
                                  stream.handle(),       &together,      1};
  const cudaError_t status = tryLaunch(config, kernel, arguments...);
  // A process may be given only some of the multiprocessors, as under MPS.
  if (status != cudaErrorCooperativeLaunchTooLarge) check(status);
  return succeeded(status);
}

}  // namespace
}  // namespace warpstep::cuda::on_chip

namespace warpstep::cuda {

bool launchOnChip(Stream& stream, const BatchNormForwardAlone& pass) {
  using namespace on_chip;
  const BatchNormOutput& op = pass.output;
  const auto tiling = tile(stream, op.shape, {op.x, op.out, op.residual}, op.residual ? 2 : 1);
  if (!tiling) return false;
  const int64_t count = 2 * tiling->splits * op.shape.channels;
  float2* partials = stream.scratch<float2>(count + tiling->blocks());
  const bool half = op.x.dtype == DType::Float16;
  const auto kernel = op.residual ? half ? forwardOnChip<Half, true> : forwardOnChip<BFloat16, true>
                      : half ? forwardOnChip<Half, false>
                                  : forwardOnChip<BFloat16, false>;
  return launchCooperatively(stream, kernel, *tiling, pass.step, op, *tiling,
                             Workspace{partials, reinterpret_cast<int*>(partials + count)});
}

bool launchOnChip(Stream& stream, const BatchNormBackwardAlone& pass) {
  using namespace on_chip;
  const auto& [step, op, merge] = pass;
  const auto tiling =
      tile(stream, op.shape, {op.x, op.dy, op.dx, merge.first, merge.second, merge.mask}, merge ? 3 : 2);
  if (!tiling) return false;
  const bool half = op.x.dtype == DType::Float16;
  const auto kernel = merge  ? half ? backwardOnChip<Half, true> : backwardOnChip<BFloat16, true>
                       : half ? backwardOnChip<Half, false>
                             : backwardOnChip<BFloat16, false>;
  return launchCooperatively(stream, kernel, *tiling, step, op, merge, *tiling,
                             stream.scratch<float2>(tiling->splits * op.shape.channels));
}

}  // namespace warpstep::cuda
