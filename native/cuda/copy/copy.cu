// Classifies a copy by its merged layout. Every path reads and writes each element once.
#include "cuda/copy/layouts.h"
#include "cuda/copy/pairs.cuh"
#include "cuda/kernel/map.cuh"
#include "cuda/kernel/strided.cuh"
#include "cuda/rows/spread.h"

namespace warpstep::cuda {
namespace {

// From about here the driver's own copy makes up for its slower start.
constexpr int64_t kDriverCopyBytes = int64_t(256) << 20;

template <class To, class From>
constexpr int kCastLength = std::min(kPackLength<To>, kPackLength<From>);

template <class To, class From>
struct CastMap {
  static constexpr int kLength = kCastLength<To, From>;
  To* out;
  const From* in;

  template <bool Aligned>
  WS_DEVICE auto load(int64_t first, int count) const {
    return Pack<From, kLength>::template load<Aligned>(in + first, count);
  }
  WS_DEVICE auto operator()(const Pack<From, kLength>& pack) const { return pack.template as<To>(); }
};

template <class To, class From>
void castContiguous(Stream& stream, To* to, const From* from, int64_t size) {
  mapContiguous(stream, CastMap<To, From>{to, from}, size, isAligned(from, kCastLength<To, From> * sizeof(From)));
}

template <int N>
constexpr int kStridedUnroll = N == 1 ? 8 : 2;

// The indexer counts packs.
template <class To, class From, int N>
__global__ void __launch_bounds__(kBlock) castStrided(To* to, const From* from, Indexer<2> indexer) {
  awaitEarlierKernels();
  constexpr int kUnroll = kStridedUnroll<N>;
  const int32_t base = blockIdx.x * (kBlock * kUnroll) + threadIdx.x;
  Pack<From, N> packs[kUnroll];
  int32_t targets[kUnroll];
#pragma unroll
  for (int i = 0; i < kUnroll; ++i) {
    const auto offsets = indexer(min(base + i * kBlock, indexer.size - 1));
    targets[i] = offsets.of[kTo];
    packs[i] = Pack<From, N>::load(from + offsets.of[kFrom]);
  }
#pragma unroll
  for (int i = 0; i < kUnroll; ++i) {
    if (base + i * kBlock < indexer.size) packs[i].template as<To>().store(to + targets[i]);
  }
}

template <int N, class To, class From>
void launchStrided(Stream& stream, To* to, const From* from, Layout<2> layout) {
  layout.shape[0] /= N;
  layout.size /= N;
  for (auto& strides : layout.strides) strides[0] *= N;
  forEachSmallPiece(layout, [&](const Layout<2>& piece, const auto& starts) {
    launch(stream, castStrided<To, From, N>, {divideUp(piece.size, kBlock * kStridedUnroll<N>)}, to + starts[kTo],
           from + starts[kFrom], Indexer<2>(piece));
  });
}

struct CopyAny {
  Dense to, from;
  SignFlips flips;
  WS_DEVICE void operator()(const int64_t* at) const { copyElement(to, at[kTo], from, at[kFrom], flips); }
};

}  // namespace
}  // namespace warpstep::cuda

void warpstep::Copy::runOnCuda(cuda::Stream& stream) const {
  using namespace cuda;
  const Layout<2> layout({&destination, &source});
  const bool writesRuns = layout.strides[kTo][0] == 1, readsRuns = layout.strides[kFrom][0] == 1;

  const auto contiguous = [&](auto* to, auto* from) { castContiguous(stream, to, from, layout.size); };
  if (layout.rank == 1 && writesRuns && readsRuns) {
    const int64_t bytes = layout.size * sizeOf(source.dtype);
    if (movesBitsOnly() && bytes >= kDriverCopyBytes && isAligned(destination.data) && isAligned(source.data)) {
      return check(cudaMemcpyAsync(destination.data, source.data, bytes, cudaMemcpyDeviceToDevice, stream.handle()));
    }
    if (dispatchCommon(*this, contiguous) || dispatchCast(OtherCasts{}, *this, contiguous) ||
        dispatchCast(InputCasts{}, *this, contiguous))
      return;
  }
  if (copyBySpreading(stream, *this, layout)) return;
  for (int dim = 1; dim < layout.rank && writesRuns && !readsRuns; ++dim) {
    if (layout.strides[kFrom][dim] != 1) continue;
    if (copyByRaggedTiles(stream, *this, layout, dim) || copyFewChannels(stream, *this, layout, dim) ||
        copyByTiles(stream, *this, layout, dim))
      return;
  }
  const auto strided = [&](auto* to, auto* from) {
    constexpr int kLength = kPackBytes / std::max(sizeof *to, sizeof *from);
    const bool packs =
        runsAreWholePacks(layout, kTo, 0, destination, kLength) && runsAreWholePacks(layout, kFrom, 0, source, kLength);
    if (packs)
      launchStrided<kLength>(stream, to, from, layout);
    else if (!copyOddRows(stream, *this, layout))
      launchStrided<1>(stream, to, from, layout);
  };
  if (!dispatchCommon(*this, strided)) forEachElement(stream, layout, CopyAny{destination, source, flips()});
}
