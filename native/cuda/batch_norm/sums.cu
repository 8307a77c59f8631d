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
constexpr int kUnrollOf = Aligned ? Terms::kUnroll : 2;

// A block takes `perSplit` of one channel's packs, counted plane after plane. Partials are [splits, channels].
template <class Terms, bool Aligned>
__global__ void __launch_bounds__(kBlock) sumPlanes(Terms terms, ChannelShape shape, Divider<int64_t> packsPerPlane,
                                                    int64_t perSplit, ChannelSums* partials) {
  awaitEarlierKernels();
  constexpr int N = Terms::N, kUnroll = kUnrollOf<Terms, Aligned>;
  const int64_t channel = blockIdx.x % unsigned(shape.channels), split = blockIdx.x / unsigned(shape.channels);
  const int64_t begin = split * perSplit + threadIdx.x,
                end = std::min((split + 1) * perSplit, shape.outer * packsPerPlane.divisor);
  const auto spanOf = [&](int64_t task) {
    const auto [slab, pack] = packsPerPlane(task);
    const int count = task >= end ? 0 : Aligned ? N : int(std::min<int64_t>(N, shape.inner - pack * N));
    return typename Window<N>::Span{(slab * shape.channels + channel) * shape.inner + pack * N, count};
  };
  const double common = terms.channelPivot(channel);
  auto basis = terms.basis(channel, begin < end ? spanOf(begin).first : 0);
  Tally<typename Terms::W> tally;
  int seen = 0;
  for (int64_t base = begin; base < end; base += kBlock * kUnroll) {
    decltype(terms.template load<Aligned>(0, 0)) packs[kUnroll];
    int counts[kUnroll];
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      const auto span = spanOf(base + i * kBlock);
      packs[i] = terms.template load<Aligned>(span.first, counts[i] = span.count);
    }
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      seen += counts[i];
      const auto values = terms.template prepare<Aligned>(packs[i], spanOf(base + i * kBlock).first, counts[i]);
#pragma unroll
      for (int j = 0; j < N; ++j) {
        if ((Aligned ? 0 : j) < counts[i]) terms.add(tally, basis, values, j);
      }
    }
    Terms::recentre(tally, basis, seen);
  }
  const ChannelSums sums = reduceBlock(terms.sums(tally, Terms::pivotOf(basis), seen, common));
  if (threadIdx.x == 0) partials[blockIdx.x] = sums;
}

// Splits take turns at the rows, so that the grid sweeps memory in order. Partials are [splits, width].
template <class Terms, bool Aligned>
__global__ void __launch_bounds__(kBlock, 2)
    sumColumns(Terms terms, ColumnMatrix<Terms::N> matrix, ChannelSums* partials) {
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
  const int present = strip.template count<Aligned>(firstRow);
#pragma unroll
  for (int j = 0; j < N; ++j)
    bases[j] = terms.basis(matrix.channelOf(column + j), j < present ? strip.indexIn(firstRow) + j : 0);
  const auto add = [&](const auto& packs, int64_t index, int count) {
    const auto values = terms.template prepare<Aligned>(packs, index, count);
#pragma unroll
    for (int j = 0; j < N; ++j) {
      if ((Aligned ? 0 : j) < count) terms.add(tallies[j], bases[j], values, j);
    }
  };
  for (int seen = 0; firstRow + seen * rowStride < matrix.rows;) {
    strip.template visitRows<Aligned, kUnroll>(terms, firstRow + seen * rowStride, rowStride, add);
    seen += kUnroll;
    // Only the last rows can be missing or short.
    if (firstRow + seen * rowStride >= matrix.rows) break;
#pragma unroll
    for (int j = 0; j < N; ++j) Terms::recentre(tallies[j], bases[j], seen);
  }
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
  const double common = terms.channelPivot(matrix.channelOf(own));
  ChannelSums sums;
#pragma unroll
  for (int each = 0; each < kRowsAtOnce; ++each) {
    const Tally<W> tally{shared[0][each][j][from], shared[1][each][j][from]};
    sums = sums + terms.sums(tally, shared[2][each][j][from], rounds + (split * kRowsAtOnce + each < rest), common);
  }
  partials[split * matrix.width + own] = sums;
}

// More than one block adds up quickly.
constexpr int64_t kMostPartialsPerChannel = 4096;
// Few enough elements for a thread that float32 sums stay accurate.
constexpr int64_t kMostPacksPerThread = 256;
// Tuned on an H200. A block of columns leaves a partial sum for each, so there is one wave of those.
constexpr int kPlaneBlocksPerMultiprocessor = 20, kColumnBlocksPerMultiprocessor = 2;

template <class Terms>
Partials sumChannels(Stream& stream, const Terms& terms, const ChannelShape& shape) {
  constexpr int N = Terms::N;
  double* spare = nullptr;
  const auto reserve = [&](int64_t count) {
    auto* sums = stream.scratch<ChannelSums>(count + divideUp(shape.channels, 2));
    spare = reinterpret_cast<double*>(sums + count);
    return sums;
  };
  if (shape.size() == 0) return {nullptr, {0, shape.channels, 1}};
  if (hasLongPlanes(shape)) {
    const int64_t packsPerPlane = divideUp(shape.inner, N), packs = shape.outer * packsPerPlane,
                  step = kBlock * Terms::kUnroll;
    const int64_t wanted = divideUp(cappedBlocks(stream, INT32_MAX, kPlaneBlocksPerMultiprocessor), shape.channels);
    const int64_t perSplit = std::min(roundUp(divideUp(packs, wanted), step), kBlock * kMostPacksPerThread);
    const ChannelShape layout{divideUp(packs, perSplit), shape.channels, 1};
    auto* sums = reserve(layout.size());
    launch(stream, terms.isAligned() && shape.inner % N == 0 ? sumPlanes<Terms, true> : sumPlanes<Terms, false>,
           {layout.size()}, terms, shape, Divider<int64_t>(packsPerPlane), perSplit, sums);
    return {sums, layout, spare};
  }
  const ColumnMatrix<N> matrix(shape, false);
  const int64_t wanted = cappedBlocks(stream, matrix.tiles * divideUp(matrix.rows, kRowsAtOnce * Terms::kUnroll),
                                      kColumnBlocksPerMultiprocessor);
  const int64_t splits = std::max(wanted / matrix.tiles, divideUp(matrix.rows, kRowsAtOnce * kMostPacksPerThread));
  auto* sums = reserve((splits + 1) * matrix.width);
  launch(stream,
         terms.isAligned() && matrix.size % N == 0 && matrix.width % N == 0 ? sumColumns<Terms, true>
                                                                            : sumColumns<Terms, false>,
         {splits * matrix.tiles}, terms, matrix, sums);
  const int64_t slabsPerRow = matrix.width / (shape.channels * shape.inner);
  if (splits * slabsPerRow * shape.inner <= kMostPartialsPerChannel)
    return {sums, {splits * slabsPerRow, shape.channels, shape.inner}, spare};
  ChannelSums* perColumn = sums + splits * matrix.width;
  finishChannelsWith(stream, {sums, {splits, matrix.width, 1}}, StoreSums{perColumn});
  return {perColumn, {slabsPerRow, shape.channels, shape.inner}, spare};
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
  const auto sumAbout = [&](const double* centres) {
    Partials partials{};
    dispatch(Floats{}, x.dtype, [&](auto tag) {
      partials = sumChannels(stream, MomentTerms<WS_TYPE(tag)>{x.as<WS_TYPE(tag)>(), shape.inner, centres}, shape);
    });
    return partials;
  };
  Partials partials = sumAbout(nullptr);
  // float64 has no digits to spare for a first element that is an outlier, so it sums again about the mean.
  double* centres = x.dtype == DType::Float64 ? partials.spare : nullptr;
  if (centres) {
    finishChannelsWith(stream, partials, FinishMoments<StoreCentre>{shape, x, nullptr, {centres}});
    partials = sumAbout(centres);
  }
  std::visit(
      [&](auto chosen) {
        finishChannelsWith(stream, partials, FinishMoments<decltype(chosen)>{shape, x, centres, chosen});
      },
      step);
}

void BatchNormGradientSums::runOnCuda(cuda::Stream& stream) const {
  using namespace cuda;
  if (merge) {
    return dispatch(Floats{}, dy.dtype, [&](auto tag) {
      using T = WS_TYPE(tag);
      const MergedGradientTerms<T> terms{{dy.as<T>(), x.as<T>(), step.statistics, relu}, merge};
      finishChannelsWith(stream, sumChannels(stream, terms, shape), step);
    });
  }
  dispatchWithWide(dy.dtype, x.dtype, [&](auto gradient, auto input) {
    const GradientTerms<WS_TYPE(gradient), WS_TYPE(input)> terms{dy.as<WS_TYPE(gradient)>(), x.as<WS_TYPE(input)>(),
                                                                 step.statistics, relu};
    finishChannelsWith(stream, sumChannels(stream, terms, shape), step);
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
