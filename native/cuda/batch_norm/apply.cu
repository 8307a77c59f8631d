// The passes that write a tensor. They run from its end to its start: the pass before them went the other way, so the
// end is what L2 still holds.
#include "core/ops/batch_norm.h"
#include "cuda/batch_norm/columns.cuh"
#include "cuda/batch_norm/residual.cuh"

namespace warpstep::cuda {
namespace {

template <class T, class Result>
struct Forward {
  using W = Wide<T>;
  using Out = Result;
  static constexpr int N = kPackLength<T>;
  BatchNormOutput op;

  WS_INLINE Out* out() const { return op.out.as<Out>(); }
  bool inputsAligned() const { return isAligned(op.x.data); }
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
    Pack<Out, N>::of(results).template store<Aligned>(out() + first, count);
  }
  WS_DEVICE void once() const { op.countBatch(); }
};

// The output is aligned, so each pack has a byte of the mask to itself.
template <class T>
struct ForwardWithResidual : Forward<T, T> {
  using Base = Forward<T, T>;
  using Base::N;
  using Base::op;
  using W = Wide<T>;

  struct Packs {
    Pack<T> x, residual;
  };
  bool inputsAligned() const { return Base::inputsAligned() && isAligned(op.residual.data); }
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

template <class T, class X>
struct Backward {
  using W = Wide<T>;
  using Out = T;
  static constexpr int N = kPackLength<T>;
  BatchNormInputGradient op;

  struct Packs {
    Pack<T> dy;
    Pack<X, N> x;
  };
  WS_INLINE Out* out() const { return op.dx.as<Out>(); }
  bool inputsAligned() const { return isAligned(op.dy.data) && isAligned(op.x.data); }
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

// Unless Aligned, a pack may reach into the next channel's plane.
template <class Pass, bool Aligned>
__global__ void __launch_bounds__(kBlock)
    applyToPlanes(Pass pass, Window<Pass::N> window, Divider<int64_t> inner, Divider<int64_t> channels) {
  awaitEarlierKernels();
  constexpr int N = Pass::N;
  if (blockIdx.x == 0 && threadIdx.x == 0) pass.once();
  const int64_t base = int64_t(gridDim.x - 1 - blockIdx.x) * (kBlock * kPlaneUnroll) + threadIdx.x;
  decltype(pass.template load<Aligned>(0, 0)) packs[kPlaneUnroll];
  decltype(pass.channel(0)) own[kPlaneUnroll], next[kPlaneUnroll];
  int nextFrom[kPlaneUnroll];
#pragma unroll
  for (int i = 0; i < kPlaneUnroll; ++i) {
    const auto span = window.template span<Aligned>(base + i * kBlock);
    packs[i] = pass.template load<Aligned>(span.first, span.count);
    const auto [plane, place] = inner(span.first);
    const int64_t channel = channels(plane).remainder;
    own[i] = pass.channel(channel);
    if (Aligned) continue;
    next[i] = pass.channel(channel + 1 == channels.divisor ? 0 : channel + 1);
    nextFrom[i] = int(std::min<int64_t>(N, inner.divisor - place));
  }
#pragma unroll
  for (int i = 0; i < kPlaneUnroll; ++i) {
    const auto span = window.template span<Aligned>(base + i * kBlock);
    typename Pass::W results[N];
#pragma unroll
    for (int j = 0; j < N; ++j) {
      if (!Aligned && j == nextFrom[i]) own[i] = next[i];
      results[j] = pass.result(own[i], packs[i], j);
    }
    pass.template store<Aligned>(results, span.first, span.count);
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
  const auto write = [&](const auto& packs, int64_t index, int count) {
    typename Pass::W results[N];
#pragma unroll
    for (int j = 0; j < N; ++j) results[j] = pass.result(own[j], packs, j);
    pass.template store<Aligned>(results, index, count);
  };
  for (int64_t base = top + threadIdx.x / kWarp; base < bottom; base += kRowsAtOnce * kUnroll)
    strip.template visitRows<Aligned, kUnroll>(pass, base, kRowsAtOnce, write);
}

// An empty tensor still gets a block, for `once`.
template <class Pass>
void apply(Stream& stream, const Pass& pass, const ChannelShape& shape) {
  constexpr int N = Pass::N;
  const Window<N> window(pass.out(), shape.size());
  const bool aligned = pass.inputsAligned() && window.isWhole();
  const ColumnMatrix<N> matrix(shape, true);
  // With few rows, looking up each column would cost more than it saves.
  if (hasLongPlanes(shape) || (shape.inner >= N && matrix.rows < 2 * kRowsAtOnce * kColumnUnroll)) {
    return launch(stream, aligned && shape.inner % N == 0 ? applyToPlanes<Pass, true> : applyToPlanes<Pass, false>,
                  {divideUp(window.packs(), kBlock * kPlaneUnroll)}, pass, window, Divider<int64_t>(shape.inner),
                  Divider<int64_t>(shape.channels));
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
  if (residual) {
    return dispatch(Floats{}, x.dtype,
                    [&](auto tag) { cuda::apply(stream, cuda::ForwardWithResidual<WS_TYPE(tag)>{{*this}}, shape); });
  }
  dispatchWithWide(x.dtype, out.dtype, [&](auto in, auto result) {
    cuda::apply(stream, cuda::Forward<WS_TYPE(in), WS_TYPE(result)>{*this}, shape);
  });
}

void BatchNormInputGradient::runOnCuda(cuda::Stream& stream) const {
  dispatchWithWide(dy.dtype, x.dtype, [&](auto gradient, auto input) {
    cuda::apply(stream, cuda::Backward<WS_TYPE(gradient), WS_TYPE(input)>{*this}, shape);
  });
}

}  // namespace warpstep
