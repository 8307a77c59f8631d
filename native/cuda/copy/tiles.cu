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

// A thread reads kIn elements at a time, and writes kOut.
template <class To, class From, int kIn, int kOut, int Width, int Height>
__global__ void __launch_bounds__(kBlock)
    transposeTiles(To* to, const From* from, Plane plane, Indexer<2, int64_t> batches) {
  awaitEarlierKernels();
  // One more word per row, so that a column spreads over the banks.
  __shared__ __align__(8) To tile[Height][Width + (sizeof(To) < 4 ? 4 / sizeof(To) : 1)];

  const auto [rest, across] = plane.tilesAcross(blockIdx.x);
  const auto [batch, down] = plane.tilesDown(rest);
  const int64_t left = int64_t(across) * Width, top = int64_t(down) * Height;
  const int width = int(std::min<int64_t>(Width, plane.width - left)),
            height = int(std::min<int64_t>(Height, plane.height - top));
  const auto starts = batches(batch);

  constexpr int kReadsDown = Height / kIn, kColumnsAtOnce = kBlock / kReadsDown, kReads = Width / kColumnsAtOnce;
  // A thread reads 16-bit columns in pairs, so that it writes whole words of the tile.
  constexpr int kPair = sizeof(To) == 2 && kReads > 1 ? 2 : 1;
  const auto columnOf = [](int read) { return read / kPair * kPair * kColumnsAtOnce + read % kPair; };
  const int readX = threadIdx.x / kReadsDown * kPair, readY = threadIdx.x % kReadsDown * kIn;
  from += starts.of[kFrom] + (left + readX) * plane.fromStrideX + top + readY;
  Pack<From, kIn> packs[kReads];
#pragma unroll
  for (int i = 0; i < kReads; ++i) {
    packs[i] = Pack<From, kIn>::load(from, readX + columnOf(i) < width && readY < height ? kIn : 0);
    from += (columnOf(i + 1) - columnOf(i)) * plane.fromStrideX;
  }
#pragma unroll
  for (int i = 0; i < kReads; i += kPair) {
#pragma unroll
    for (int j = 0; j < kIn; ++j) {
      To* place = &tile[readY + j][readX + columnOf(i)];
      if constexpr (kPair == 2) {
        const From pair[] = {packs[i][j], packs[i + 1][j]};
        *reinterpret_cast<uint32_t*>(place) = Pack<To, 2>::of(pair).words[0];
      } else {
        *place = convert<To>(packs[i][j]);
      }
    }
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

template <int In, int Out, int Width, int Height, class To, class From>
void launchTiles(Stream& stream, To* to, const From* from, const Layout<2>& layout, int dim) {
  const int64_t across = divideUp(layout.shape[0], Width), down = divideUp(layout.shape[dim], Height);
  const Plane plane{layout.shape[0],          layout.shape[dim],        layout.strides[kTo][dim],
                    layout.strides[kFrom][0], Divider<int32_t>(across), Divider<int32_t>(down)};
  const Layout<2> batches = batchOf(layout, dim);
  launch(stream, transposeTiles<To, From, In, Out, Width, Height>, {across * down * batches.size}, to, from, plane,
         Indexer<2, int64_t>(batches));
}

}  // namespace

bool copyByTiles(Stream& stream, const Copy& copy, const Layout<2>& layout, int dim) {
  if (std::min(layout.shape[0], layout.shape[dim]) < kShortestSide) return false;
  return dispatchCommon(copy, [&](auto* to, auto* from) {
    constexpr int kIn = kPackBytes / sizeof *from, kOut = kPackBytes / sizeof *to;
    const bool readsPacks = runsAreWholePacks(layout, kFrom, dim, copy.source, kIn);
    const bool packed = readsPacks && runsAreWholePacks(layout, kTo, 0, copy.destination, kOut);
    if constexpr (sizeof *to == 2 && sizeof *from == 2) {
      // Long columns are read faster 256 bytes at a time, if the narrower rows are still whole sectors.
      if (readsPacks && layout.shape[dim] >= 1024 && runsAreWholePacks(layout, kTo, 0, copy.destination, 2 * kOut))
        return launchTiles<kIn, kOut, 32, 128>(stream, to, from, layout, dim);
      // 16-bit elements are too many to move one by one. Channels are usually whole packs, and planes whole words.
      if (!packed && readsPacks && layout.shape[0] > 128 && runsAreWholePacks(layout, kTo, 0, copy.destination, 2))
        return launchTiles<kIn, 2, 256, 32>(stream, to, from, layout, dim);
    }
    if (packed) return launchTiles<kIn, kOut, 64, 64>(stream, to, from, layout, dim);
    // Misaligned rows are written in partial sectors at each edge of a tile, so a wider one has fewer of them.
    if (layout.shape[0] > 64) return launchTiles<1, 1, 128, 32>(stream, to, from, layout, dim);
    launchTiles<1, 1, 64, 64>(stream, to, from, layout, dim);
  });
}

}  // namespace warpstep::cuda
