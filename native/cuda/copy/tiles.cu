// Transposes, with a cast, through a tile of shared memory: both the reads and the writes are then runs.
#include "cuda/copy/layouts.h"
#include "cuda/copy/pairs.cuh"
#include "cuda/kernel/pack.cuh"
#include "cuda/kernel/strided.cuh"

namespace warpstep::cuda {
namespace {

constexpr int64_t kShortestSide = 8;

// The destination is contiguous along x and the source along y.
struct Plane {
  int64_t width, height;
  int64_t toStrideY, fromStrideX;
  Divider<int32_t> tilesAcross, tilesDown;
};

template <class To, class From, bool Packed, int Width, int Height>
__global__ void __launch_bounds__(kBlock)
    transposeTiles(To* to, const From* from, Plane plane, Indexer<2, int64_t> batches) {
  awaitEarlierKernels();
  constexpr int kIn = Packed ? kPackLength<From> : 1, kOut = Packed ? kPackLength<To> : 1;
  // One more word per row, so that a column spreads over the banks.
  __shared__ To tile[Height][Width + (sizeof(To) < 4 ? 4 / sizeof(To) : 1)];

  const auto [rest, across] = plane.tilesAcross(blockIdx.x);
  const auto [batch, down] = plane.tilesDown(rest);
  const int64_t left = int64_t(across) * Width, top = int64_t(down) * Height;
  const int width = int(std::min<int64_t>(Width, plane.width - left)),
            height = int(std::min<int64_t>(Height, plane.height - top));
  const auto starts = batches(batch);

  constexpr int kReadsDown = Height / kIn, kColumnsAtOnce = kBlock / kReadsDown, kReads = Width / kColumnsAtOnce;
  const int readX = threadIdx.x / kReadsDown, readY = threadIdx.x % kReadsDown * kIn;
  from += starts.of[kFrom] + (left + readX) * plane.fromStrideX + top + readY;
  Pack<From, kIn> packs[kReads];
#pragma unroll
  for (int i = 0; i < kReads; ++i, from += kColumnsAtOnce * plane.fromStrideX) {
    packs[i] = Pack<From, kIn>::load(from, readX + i * kColumnsAtOnce < width && readY < height ? kIn : 0);
  }
#pragma unroll
  for (int i = 0; i < kReads; ++i) {
#pragma unroll
    for (int j = 0; j < kIn; ++j) tile[readY + j][readX + i * kColumnsAtOnce] = convert<To>(packs[i][j]);
  }
  __syncthreads();

  constexpr int kWritesAcross = Width / kOut, kRowsAtOnce = kBlock / kWritesAcross;
  const int writeX = threadIdx.x % kWritesAcross * kOut, writeY = threadIdx.x / kWritesAcross;
  to += starts.of[kTo] + (top + writeY) * plane.toStrideY + left + writeX;
#pragma unroll
  for (int y = 0; y < Height; y += kRowsAtOnce, to += kRowsAtOnce * plane.toStrideY) {
    To values[kOut];
#pragma unroll
    for (int j = 0; j < kOut; ++j) values[j] = tile[writeY + y][writeX + j];
    if (writeY + y < height && writeX < width) Pack<To, kOut>::of(values).store(to);
  }
}

template <bool Packed, int Width, int Height, class To, class From>
void launchTiles(Stream& stream, To* to, const From* from, const Layout<2>& layout, int dim) {
  const int64_t across = divideUp(layout.shape[0], Width), down = divideUp(layout.shape[dim], Height);
  const Plane plane{layout.shape[0],          layout.shape[dim],        layout.strides[kTo][dim],
                    layout.strides[kFrom][0], Divider<int32_t>(across), Divider<int32_t>(down)};
  const Layout<2> batches = batchOf(layout, dim);
  launch(stream, transposeTiles<To, From, Packed, Width, Height>, {across * down * batches.size}, to, from, plane,
         Indexer<2, int64_t>(batches));
}

}  // namespace

bool copyByTiles(Stream& stream, const Copy& copy, const Layout<2>& layout, int dim) {
  if (std::min(layout.shape[0], layout.shape[dim]) < kShortestSide) return false;
  return dispatchCommon(copy, [&](auto* to, auto* from) {
    const bool packed = runsAreWholePacks(layout, kTo, 0, copy.destination, kPackBytes / sizeof *to) &&
                        runsAreWholePacks(layout, kFrom, dim, copy.source, kPackBytes / sizeof *from);
    if (packed) return launchTiles<true, 64, 64>(stream, to, from, layout, dim);
    // Misaligned rows are written in partial sectors at each edge of a tile, so a wider one has fewer of them.
    if (layout.shape[0] > 64) return launchTiles<false, 128, 32>(stream, to, from, layout, dim);
    launchTiles<false, 64, 64>(stream, to, from, layout, dim);
  });
}

}  // namespace warpstep::cuda
