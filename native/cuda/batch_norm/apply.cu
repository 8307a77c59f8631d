// The passes that write a tensor. They run from its end to its start: the pass before them went the other way, so the
// end is what L2 still holds.
#include "core/ops/batch_norm.h"
#include "cuda/batch_norm/columns.cuh"
#include "cuda/batch_norm/residual.cuh"

namespace warpstep::cuda {
namespace {

// A pass loads packs, looks up a channel's values, works out each element's result and stores those. kPlaneBlocks is
// how many blocks of applyToPlanes its registers allow on a multiprocessor.
template <class T>
struct Forward {
  using W = Wide<T>;
  using Result = W;
  static constexpr int N = kPackLength<T>, kPlaneBlocks = sizeof(T) == 8 ? 5 : 6;
  BatchNormOutput op;

  WS_INLINE T* out() const { return op.out.as<T>(); }
  bool othersAligned() const { return isAligned(op.x.data); }
  template <bool Aligned>
  WS_DEVICE Pack<T> load(int64_t first, int count) const {
    return Pack<T>::template load<Aligned>(op.x.as<T>() + first, count);
  }
  WS_DEVICE ChannelMap<W> channel(int64_t index) const { return op.map<W>(index); }
  WS_DEVICE W result(const ChannelMap<W>& map, const Pack<T>& x, int j) const {
    return map.forward(convert<W>(x[j]), op.relu);
  }
  template <bool Aligned>
  WS_DEVICE void store(W (&results)[N], int64_t first, int count) const {
    Pack<T>::of(results).template store<Aligned>(out() + first, count);
  }
  WS_DEVICE void once() const { op.countBatch(); }
};

// The output is aligned, so each pack has a byte of the mask to itself.
template <class T>
struct ForwardWithResidual : Forward<T> {
  using Base = Forward<T>;
  using Base::N;
  using Base::op;
  using W = Wide<T>;
  static constexpr int kPlaneBlocks = 4;

  struct Packs {
    Pack<T> x, residual;
  };
  bool othersAligned() const { return Base::othersAligned() && isAligned(op.residual.data); }
  template <bool Aligned>
  WS_DEVICE Packs load(int64_t first, int count) const {
    return {Base::template load<Aligned>(first, count),
            Pack<T>::template load<Aligned>(op.residual.template as<T>() + first, count)};
  }
  WS_DEVICE W result(const ChannelMap<W>& map, const Packs& packs, int j) const {
    return map.affine(convert<W>(packs.x[j])) + convert<W>(packs.residual[j]);
  }
  template <bool Aligned>
  WS_DEVICE void store(W (&results)[N], int64_t first, int count) const {
    const uint8_t bits = activatePack(results, op.relu);
    if (op.mask && count > 0) op.mask.template as<uint8_t>()[uint64_t(first) / N] = bits;
    Base::template store<Aligned>(results, first, count);
  }
};

template <class T>
struct ForwardWithNorm : Forward<T> {
  using Base = Forward<T>;
  using Base::N;
  using Base::op;
  using W = Wide<T>;
  static constexpr int kPlaneBlocks = 4;

  struct Channel {
    ChannelMap<W> output, norm;
  };
  struct Result {
    W output, norm;
  };
  bool othersAligned() const { return Base::othersAligned() && isAligned(op.norm.data); }
  WS_DEVICE Channel channel(int64_t index) const { return {Base::channel(index), op.template normMap<W>(index)}; }
  WS_DEVICE Result result(const Channel& maps, const Pack<T>& x, int j) const {
    return {Base::result(maps.output, x, j), maps.norm.affine(convert<W>(x[j]))};
  }
  template <bool Aligned>
  WS_DEVICE void store(Result (&results)[N], int64_t first, int count) const {
    W outputs[N], norms[N];
#pragma unroll
    for (int j = 0; j < N; ++j) outputs[j] = results[j].output, norms[j] = results[j].norm;
    Base::template store<Aligned>(outputs, first, count);
    Pack<W, N>::of(norms).template store<Aligned>(op.norm.template as<W>() + first, count);
  }
};

template <class T, class X>
struct Backward {
  using W = Wide<T>;
  using Result = W;
  static constexpr int N = kPackLength<T>, kPlaneBlocks = 4;
  BatchNormInputGradient op;

  struct Packs {
    Pack<T> dy;
    Pack<X, N> x;
  };
  WS_INLINE T* out() const { return op.dx.as<T>(); }
  bool othersAligned() const { return isAligned(op.dy.data) && loadsAligned<N>(op.x.as<X>(), op.shape.size()); }
  template <bool Aligned>
  WS_DEVICE Packs load(int64_t first, int count) const {
    return {Pack<T>::template load<Aligned>(op.dy.as<T>() + first, count),
            Pack<X, N>::template load<Aligned>(op.x.as<X>() + first, count)};
  }
  WS_DEVICE ChannelBackward<W> channel(int64_t index) const {
    return ChannelBackward<W>::load(op.statistics, op.corrections, index);
  }
  WS_DEVICE W result(const ChannelBackward<W>& map, const Packs& packs, int j) const {
    return map.backward(convert<W>(packs.dy[j]), convert<W>(packs.x[j]), op.relu);
  }
  template <bool Aligned>
  WS_DEVICE void store(W (&results)[N], int64_t first, int count) const {
    Pack<T>::of(results).template store<Aligned>(out() + first, count);
  }
  WS_DEVICE void once() const {}
};

constexpr int kPlaneUnroll = 2, kColumnUnroll = 4, kColumnBlocksPerMultiprocessor = 128;

// Finds channels with 64-bit divisions for a block's first element only.
struct PlaneFinder {
  Divider<int64_t> inner, channels;
  // A plane that is longer than a block's share ends in it at most once, just as one of that length would.
  Divider<int32_t> nearInner, nearChannels;
};

// A block takes a stretch of the output's packs, and its threads take them in turn. A pack that reaches into the next
// channel's plane has those elements worked out again.
template <class Pass, bool Aligned>
__global__ void __launch_bounds__(kBlock, blocksAtOnce(Aligned ? Pass::kPlaneBlocks : 4, kBlock))
    applyToPlanes(Pass pass, Window<Pass::N> window, PlaneFinder finder) {
  awaitEarlierKernels();
  constexpr int N = Pass::N, kStretch = kBlock * kPlaneUnroll * N;
  if (blockIdx.x == 0 && threadIdx.x == 0) pass.once();
  const int64_t edge = int64_t(gridDim.x - 1 - blockIdx.x) * kStretch - (Aligned ? 0 : window.lead);
  const int64_t start = Aligned ? edge : std::max<int64_t>(edge, 0);
  const int size = int(std::min(edge + kStretch, window.size) - start);
  decltype(pass.template load<Aligned>(0, 0)) packs[kPlaneUnroll];
  int firsts[kPlaneUnroll], counts[kPlaneUnroll];
#pragma unroll
  for (int i = 0; i < kPlaneUnroll; ++i) {
    const int from = (i * kBlock + int(threadIdx.x)) * N + int(edge - start);
    firsts[i] = Aligned ? from : max(from, 0);
    counts[i] = min(from + N, size) - firsts[i];
    packs[i] = pass.template load<Aligned>(start + firsts[i], counts[i]);
  }

  const auto [plane, place] = finder.inner(start);
  const int firstChannel = int(finder.channels(plane).remainder), inner = finder.nearInner.divisor;
  const int nearPlace = inner - int(std::min<int64_t>(finder.inner.divisor - place, inner));
  decltype(pass.channel(0)) own[kPlaneUnroll];
  int channels[kPlaneUnroll], left[kPlaneUnroll];
#pragma unroll
  for (int i = 0; i < kPlaneUnroll; ++i) {
    const auto [planesOn, into] = finder.nearInner(nearPlace + firsts[i]);
    own[i] = pass.channel(channels[i] = finder.nearChannels(firstChannel + planesOn).remainder);
    left[i] = inner - into;
  }
#pragma unroll
  for (int i = 0; i < kPlaneUnroll; ++i) {
    typename Pass::Result results[N];
#pragma unroll
    for (int j = 0; j < N; ++j) results[j] = pass.result(own[i], packs[i], j);
    if (left[i] < N) {
      const auto next = pass.channel(channels[i] + 1 == finder.nearChannels.divisor ? 0 : channels[i] + 1);
#pragma unroll
      for (int j = 1; j < N; ++j) {
        if (j >= left[i]) results[j] = pass.result(next, packs[i], j);
      }
    }
    if (Aligned && counts[i] == N)
      pass.template store<true>(results, start + firsts[i], N);
    else if (counts[i] > 0)
      pass.template store<false>(results, start + firsts[i], counts[i]);
  }
}

// A block takes `rowsPerBlock` rows of one tile of columns. The channels' values are looked up once, a column a thread.
template <class Pass, bool Aligned>
__global__ void __launch_bounds__(kBlock, 2) applyToColumns(Pass pass, ColumnMatrix<Pass::N> matrix, int rowsPerBlock) {
  awaitEarlierKernels();
  constexpr int N = Pass::N, kUnroll = Aligned ? kColumnUnroll : kColumnUnroll / 2, kTileWidth = kWarp * N;
  using Channel = decltype(pass.channel(0));
  struct alignas(Channel) Slot {
    char bytes[sizeof(Channel)];
  };
  __shared__ Slot shared[N][kWarp];
  if (blockIdx.x == 0 && threadIdx.x == 0) pass.once();
  const unsigned block = gridDim.x - 1 - blockIdx.x;
  const int64_t tileStart = int64_t(block % unsigned(matrix.tiles)) * kTileWidth,
                column = tileStart + threadIdx.x % kWarp * N;
  const int64_t top = int64_t(block / unsigned(matrix.tiles)) * rowsPerBlock,
                bottom = std::min(top + rowsPerBlock, matrix.rows);
  if (threadIdx.x < kTileWidth)
    shared[threadIdx.x % N][threadIdx.x / N] = bitCast<Slot>(pass.channel(matrix.channelOf(tileStart + threadIdx.x)));
  __syncthreads();
  Channel own[N];
#pragma unroll
  for (int j = 0; j < N; ++j) own[j] = bitCast<Channel>(shared[j][threadIdx.x % kWarp]);

  const auto strip = matrix.strip(column);
  const auto write = [&](const auto& packs, int64_t index, int count, auto whole) {
    typename Pass::Result results[N];
#pragma unroll
    for (int j = 0; j < N; ++j) results[j] = pass.result(own[j], packs, j);
    pass.template store<whole.value>(results, index, count);
  };
#pragma unroll 1
  for (int64_t base = top + threadIdx.x / kWarp; base < bottom; base += kRowsAtOnce * kUnroll)
    strip.template visitRows<Aligned, kUnroll>(pass, base, kRowsAtOnce, write);
  if (Aligned) strip.visitShortPack(pass, top + threadIdx.x / kWarp, kRowsAtOnce, bottom, write);
}

// An empty tensor still gets a block, for `once`.
template <class Pass>
void apply(Stream& stream, const Pass& pass, const ChannelShape& shape) {
  constexpr int N = Pass::N;
  const Window<N> window(pass.out(), shape.size());
  const bool aligned = pass.othersAligned() && window.lead == 0;
  const ColumnMatrix<N> matrix(shape, true);
  // With few rows, looking up each column would cost more than it saves.
  const bool byPlanes = hasLongPlanes(shape) || (shape.inner >= N && matrix.rows < 2 * kRowsAtOnce * kColumnUnroll);
  if (byPlanes && shape.channels <= 1 << 30) {
    constexpr int64_t kStretch = kBlock * kPlaneUnroll * N;
    const PlaneFinder finder{Divider<int64_t>(shape.inner), Divider<int64_t>(shape.channels),
                             Divider<int32_t>(std::min(shape.inner, kStretch)), Divider<int32_t>(shape.channels)};
    return launch(stream, aligned ? applyToPlanes<Pass, true> : applyToPlanes<Pass, false>,
                  {divideUp(window.packs(), kBlock * kPlaneUnroll)}, pass, window, finder);
  }

  constexpr int kStep = kRowsAtOnce * kColumnUnroll;
  const int64_t steps = std::max<int64_t>(divideUp(matrix.rows, kStep), 1);
  const int64_t stepsPerBlock =
      std::min(steps, divideUp(steps * matrix.tiles, cappedBlocks(stream, INT32_MAX, kColumnBlocksPerMultiprocessor)));
  launch(stream, aligned ? applyToColumns<Pass, true> : applyToColumns<Pass, false>,
         {matrix.tiles * divideUp(steps, stepsPerBlock)}, pass, matrix, int(stepsPerBlock * kStep));
}

}  // namespace
}  // namespace warpstep::cuda

namespace warpstep {

void BatchNormOutput::runOnCuda(cuda::Stream& stream) const {
  using namespace cuda;
  dispatch(Floats{}, x.dtype, [&](auto tag) {
    using T = WS_TYPE(tag);
    if (residual) return apply(stream, ForwardWithResidual<T>{{*this}}, shape);
    if (norm) return apply(stream, ForwardWithNorm<T>{{*this}}, shape);
    apply(stream, Forward<T>{*this}, shape);
  });
}

void BatchNormInputGradient::runOnCuda(cuda::Stream& stream) const {
  dispatchWithWide(dy.dtype, x.dtype, [&](auto gradient, auto input) {
    cuda::apply(stream, cuda::Backward<WS_TYPE(gradient), WS_TYPE(input)>{*this}, shape);
  });
}

}  // namespace warpstep
