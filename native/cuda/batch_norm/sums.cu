// The passes that reduce each channel. Threads sum in the data's wide type; from there on it is float64, in a fixed
// order, through partial sums that a second kernel adds and hands to the channel's step.
#include "core/ops/batch_norm.h"
#include "cuda/batch_norm/columns.cuh"
#include "cuda/batch_norm/finish.cuh"
#include "cuda/batch_norm/terms.cuh"

namespace warpstep::cuda {
namespace {

// Misaligned loads hold twice the registers.
template <class Terms, bool Aligned>
constexpr int kUnrollOf = Aligned ? Terms::kUnroll : Terms::kMisalignedUnroll;

// How a channel is split among blocks: each takes a few whole planes, or a piece of one. Call either a run.
struct Runs {
  int length, perBlock;
  unsigned perPlane;
  // How many of the tensor's packs a run may reach into.
  Divider<int32_t> packs;
};

// Threads take turns at the packs that cover the block's runs, and leave out the elements that lie beyond a run's ends.
// So loads are aligned wherever planes start. Partials are [splits, channels].
template <class Terms, bool Aligned>
__global__ void __launch_bounds__(kBlock, blocksAtOnce(Terms::kPlaneBlocks, kBlock))
    sumPlanes(Terms terms, ChannelShape shape, Runs runs, Partial* partials) {
  awaitEarlierKernels();
  constexpr int N = Terms::N, kUnroll = kUnrollOf<Terms, Aligned>;
  const unsigned channel = blockIdx.x % unsigned(shape.channels), split = blockIdx.x / unsigned(shape.channels);
  const int64_t slab = int64_t(split / runs.perPlane) * runs.perBlock,
                skipped = int64_t(split % runs.perPlane) * runs.length;
  const int64_t start = (slab * shape.channels + channel) * shape.inner + skipped,
                stride = shape.channels * shape.inner;
  const int length = int(std::min<int64_t>(runs.length, shape.inner - skipped));
  const int tasks = int(std::min<int64_t>(runs.perBlock, shape.outer - slab)) * runs.packs.divisor;
  // The run has the pack's elements from `begin` to `end`.
  struct Cover {
    int64_t first;
    int begin, end;
  };
  const auto coverOf = [&](int task) {
    const auto [run, pack] = runs.packs(task);
    const int64_t runStart = start + unsigned(run) * stride;
    const int offset = pack * N - int(runStart & (N - 1));
    return Cover{runStart + offset, max(-offset, 0), task < tasks ? min(max(length - offset, 0), N) : 0};
  };
  const auto common = terms.basis(channel, start);
  // A thread's pivot is near its first pack, so that few threads start from the same outlier.
  const auto [firstRun, firstPack] = runs.packs(min(int(threadIdx.x), tasks - 1));
  auto basis = terms.basis(channel, start + firstRun * stride + min(firstPack * N, length - 1));
  Tally<typename Terms::W> tally;
  int seen = 0;
#pragma unroll 1
  for (int base = threadIdx.x; base < tasks; base += kBlock * kUnroll) {
    decltype(terms.template load<Aligned>(0, 0)) packs[kUnroll];
    Cover covers[kUnroll];
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      covers[i] = coverOf(base + i * kBlock);
      packs[i] = terms.template load<Aligned>(covers[i].first, covers[i].end);
    }
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      const auto [first, begin, end] = covers[i];
      const auto values = terms.template prepare<false>(packs[i], first, end);
      const unsigned present = ~(~0u << end) & ~0u << begin;
      seen += __popc(present);
#pragma unroll
      for (int j = 0; j < N; ++j) {
        if (present >> j & 1) terms.add(tally, basis, values, j);
      }
    }
    Terms::recentre(tally, basis, seen);
  }
  const Partial mine = Terms::partial(tally, Terms::pivotOf(basis), seen);
  const Partial all = joinPartials(Terms::pivotOf(common), Terms::kJoinTwice,
                                   [&](double pivot) { return reduceBlock(mine.about(pivot)); });
  if (threadIdx.x == 0) partials[blockIdx.x] = all;
}

// Splits take turns at the rows, so that the grid sweeps memory in order. Partials are [splits, width].
template <class Terms, bool Aligned>
__global__ void __launch_bounds__(kBlock, 2) sumColumns(Terms terms, ColumnMatrix<Terms::N> matrix, Partial* partials) {
  awaitEarlierKernels();
  using W = typename Terms::W;
  constexpr int N = Terms::N, kUnroll = kUnrollOf<Terms, Aligned> * Terms::kColumnDepth, kTileWidth = kWarp * N;
  __shared__ W shared[3][kRowsAtOnce][N][kWarp + 1];
  const int lane = threadIdx.x % kWarp, level = threadIdx.x / kWarp;
  const int64_t tile = blockIdx.x % unsigned(matrix.tiles), split = blockIdx.x / unsigned(matrix.tiles);
  const int64_t column = tile * kTileWidth + lane * N,
                rowStride = int64_t(gridDim.x / unsigned(matrix.tiles)) * kRowsAtOnce;
  const int64_t firstRow = split * kRowsAtOnce + level;

  typename Terms::Basis bases[N];
  Tally<W> tallies[N];
  const auto strip = matrix.strip(column);
  const int present = strip.template count<false>(firstRow);
#pragma unroll
  for (int j = 0; j < N; ++j)
    bases[j] = terms.basis(matrix.channelOf(column + j), j < present ? strip.indexIn(firstRow) + j : 0);
  const auto add = [&](const auto& packs, int64_t index, int count, auto whole) {
    const auto values = terms.template prepare<whole.value>(packs, index, count);
#pragma unroll
    for (int j = 0; j < N; ++j) {
      if ((whole.value ? 0 : j) < count) terms.add(tallies[j], bases[j], values, j);
    }
  };
#pragma unroll 1
  for (int seen = 0; firstRow + seen * rowStride < matrix.rows;) {
    strip.template visitRows<Aligned, kUnroll>(terms, firstRow + seen * rowStride, rowStride, add);
    seen += kUnroll;
    // Only the last rows can be missing or short.
    if (firstRow + seen * rowStride >= matrix.rows) break;
#pragma unroll
    for (int j = 0; j < N; ++j) Terms::recentre(tallies[j], bases[j], seen);
  }
  if (Aligned) strip.visitShortPack(terms, firstRow, rowStride, matrix.rows, add);
#pragma unroll
  for (int j = 0; j < N; ++j) {
    shared[0][level][j][lane] = tallies[j].first;
    shared[1][level][j][lane] = tallies[j].second;
    shared[2][level][j][lane] = Terms::pivotOf(bases[j]);
  }
  __syncthreads();

  // Now a thread has one column, and adds up the levels.
  const int64_t own = tile * kTileWidth + threadIdx.x;
  if (threadIdx.x >= kTileWidth || own >= matrix.width) return;
  const int j = threadIdx.x % N, from = threadIdx.x / N;
  const int64_t height = matrix.rows - ((matrix.rows - 1) * matrix.width + own >= matrix.size);
  const int64_t rounds = height / rowStride, rest = height - rounds * rowStride;
  partials[split * matrix.width + own] = joinPartials(shared[2][0][j][from], Terms::kJoinTwice, [&](double pivot) {
    Partial sum{{}, 0, pivot};
#pragma unroll 1
    for (int each = 0; each < kRowsAtOnce; ++each) {
      const Tally<W> tally{shared[0][each][j][from], shared[1][each][j][from]};
      const int64_t count = rounds + (split * kRowsAtOnce + each < rest);
      sum = sum + Terms::partial(tally, shared[2][each][j][from], count).about(pivot);
    }
    return sum;
  });
}

// More than one block adds up quickly.
constexpr int64_t kMostPartialsPerChannel = 4096;
// Few enough elements for a thread that float32 sums stay accurate.
constexpr int64_t kMostPacksPerThread = 256;
// Tuned on an H200. A block of columns leaves a partial sum for each, so there is one wave of those.
constexpr int kPlaneBlocksPerMultiprocessor = 20, kColumnBlocksPerMultiprocessor = 2;

template <class Terms>
Partials sumByPlanes(Stream& stream, const Terms& terms, const ChannelShape& shape) {
  constexpr int N = Terms::N;
  const int64_t wanted = divideUp(cappedBlocks(stream, INT32_MAX, kPlaneBlocksPerMultiprocessor), shape.channels);
  const int64_t step = kBlock * Terms::kUnroll * N;
  const int64_t share = std::min(roundUp(divideUp(shape.perChannel(), wanted), step), kBlock * kMostPacksPerThread * N);
  const int64_t length =
      shape.inner <= share ? shape.inner : roundUp(divideUp(shape.inner, divideUp(shape.inner, share)), kWarp * N);
  const int64_t furthestIntoPack = N - std::gcd<int64_t>(shape.inner, N);
  const Runs runs{int(length), int(std::max<int64_t>(share / shape.inner, 1)), unsigned(divideUp(shape.inner, length)),
                  Divider<int32_t>(divideUp(furthestIntoPack + length, N))};
  const ChannelShape layout{divideUp(shape.outer, runs.perBlock) * runs.perPlane, shape.channels, 1};
  auto* partials = stream.scratch<Partial>(layout.size());
  launch(stream, terms.isAligned(shape.size()) ? sumPlanes<Terms, true> : sumPlanes<Terms, false>, {layout.size()},
         terms, shape, runs, partials);
  return {partials, layout, Terms::kJoinTwice};
}

template <class Terms>
Partials sumChannels(Stream& stream, const Terms& terms, const ChannelShape& shape) {
  constexpr int N = Terms::N;
  constexpr bool kTwice = Terms::kJoinTwice;
  if (shape.size() == 0) return {nullptr, {0, shape.channels, 1}, false};
  if (hasLongPlanes(shape)) return sumByPlanes(stream, terms, shape);
  const ColumnMatrix<N> matrix(shape, false);
  const int64_t wanted = cappedBlocks(stream, matrix.tiles * divideUp(matrix.rows, kRowsAtOnce * Terms::kUnroll),
                                      kColumnBlocksPerMultiprocessor);
  const int64_t splits = std::max(wanted / matrix.tiles, divideUp(matrix.rows, kRowsAtOnce * kMostPacksPerThread));
  auto* sums = stream.scratch<Partial>((splits + 1) * matrix.width);
  launch(stream,
         terms.isAligned(matrix.size) && matrix.width % N == 0 ? sumColumns<Terms, true> : sumColumns<Terms, false>,
         {splits * matrix.tiles}, terms, matrix, sums);
  const int64_t slabsPerRow = matrix.width / (shape.channels * shape.inner);
  if (splits * slabsPerRow * shape.inner <= kMostPartialsPerChannel)
    return {sums, {splits * slabsPerRow, shape.channels, shape.inner}, kTwice};
  Partial* perColumn = sums + splits * matrix.width;
  finishChannelsWith(stream, {sums, {splits, matrix.width, 1}, kTwice}, StorePartial{perColumn});
  return {perColumn, {slabsPerRow, shape.channels, shape.inner}, kTwice};
}

template <class Step>
__global__ void stepChannels(int64_t channels, Step step) {
  awaitEarlierKernels();
  const int64_t channel = int64_t(blockIdx.x) * kBlock + threadIdx.x;
  if (channel < channels) step(channel);
}

}  // namespace
}  // namespace warpstep::cuda

namespace warpstep {

void BatchNormMoments::runOnCuda(cuda::Stream& stream) const {
  using namespace cuda;
  Partials partials{};
  dispatch(Floats{}, x.dtype,
           [&](auto tag) { partials = sumChannels(stream, MomentTerms<WS_TYPE(tag)>{x.as<WS_TYPE(tag)>()}, shape); });
  std::visit(
      [&](auto chosen) { finishChannelsWith(stream, partials, FinishMoments<decltype(chosen)>{shape, x, chosen}); },
      step);
}

void BatchNormGradientSums::runOnCuda(cuda::Stream& stream) const {
  using namespace cuda;
  if (merge) {
    return dispatch(Floats{}, dy.dtype, [&](auto tag) {
      using T = WS_TYPE(tag);
      const MergedGradientTerms<T> terms{{dy.as<T>(), x.as<T>(), step.statistics, relu}, merge};
      finishChannelsWith(stream, sumChannels(stream, terms, shape), FinishGradients{step});
    });
  }
  dispatchWithWide(dy.dtype, x.dtype, [&](auto gradient, auto input) {
    const GradientTerms<WS_TYPE(gradient), WS_TYPE(input)> terms{dy.as<WS_TYPE(gradient)>(), x.as<WS_TYPE(input)>(),
                                                                 step.statistics, relu};
    finishChannelsWith(stream, sumChannels(stream, terms, shape), FinishGradients{step});
  });
}

void BatchNormChannels::runOnCuda(cuda::Stream& stream) const {
  using namespace cuda;
  std::visit(
      [&](auto chosen) {
        launch(stream, stepChannels<decltype(chosen)>, {divideUp(channels, kBlock)}, channels, chosen);
      },
      step);
}

}  // namespace warpstep
