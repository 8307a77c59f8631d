// Transposes into long rows, where either side is not whole, aligned packs. Each row of a tile starts where one of its
// packs does, so a tile reads a pack's length of columns more than it writes. In shared memory each row lies as far
// into a pack as it will in the destination.
#include "cuda/copy/layouts.h"
#include "cuda/kernel/staging.cuh"
#include "cuda/kernel/strided.cuh"

namespace warpstep::cuda {
namespace {

constexpr int kReads = 4;

// The destination is contiguous along x and the source along y.
struct RaggedPlane {
  int64_t width, height;
  int64_t toStrideY, fromStrideX;
  // Of a tile.
  Divider<int32_t> packsDown, packsAcross;
  // In shared memory, from a row to the next, and from the rows of one pack down to those of the next.
  int pitch, packPitch;
  // Tiles share sectors with their neighbours, so those along the shorter side run together and meet them in L2.
  bool downFirst;
  Divider<int32_t> innerTiles, outerTiles;
};

template <class T>
__global__ void __launch_bounds__(kBlock)
    transposeRagged(T* to, const T* from, RaggedPlane plane, Indexer<2, int64_t> batches) {
  awaitEarlierKernels();
  constexpr int N = kPackLength<T>;
  const auto [rest, inner] = plane.innerTiles(blockIdx.x);
  const auto [batch, outer] = plane.outerTiles(rest);
  const int tileWidth = plane.packsAcross.divisor * N, tileHeight = plane.packsDown.divisor * N;
  const int64_t left = int64_t(plane.downFirst ? outer : inner) * tileWidth;
  const int64_t top = int64_t(plane.downFirst ? inner : outer) * tileHeight;
  // Columns count from `left`. The tile reads those from `begin` to before `end`.
  const int begin = left == 0 ? 0 : 1 - N, end = int(std::min<int64_t>(tileWidth, plane.width - left));
  const int height = int(std::min<int64_t>(tileHeight, plane.height - top));
  const auto starts = batches(batch);
  from += starts.of[kFrom] + left * plane.fromStrideX + top;
  to += starts.of[kTo] + top * plane.toStrideY + left;
  T* const tile = reinterpret_cast<T*>(dynamicShared()) + N + Window<N, int>(to, 0).lead;

  Pack<T> packs[kReads];
#pragma unroll
  for (int i = 0; i < kReads; ++i) {
    const auto [column, pack] = plane.packsDown(i * kBlock + threadIdx.x);
    const int x = begin + column, count = x < end ? min(N, height - pack * N) : 0;
    packs[i] = Pack<T>::template load<false>(from + x * plane.fromStrideX + pack * N, count);
  }
#pragma unroll
  for (int i = 0; i < kReads; ++i) {
    const auto [column, pack] = plane.packsDown(i * kBlock + threadIdx.x);
    if (begin + column >= end) break;
    T* const place = tile + pack * plane.packPitch + begin + column;
#pragma unroll
    for (int j = 0; j < N; ++j) place[j * plane.pitch] = packs[i][j];
  }
  __syncthreads();

#pragma unroll 1
  for (int task = threadIdx.x; task < height * plane.packsAcross.divisor; task += kBlock) {
    const auto [y, pack] = plane.packsAcross(task);
    T* const row = to + y * plane.toStrideY;
    const int x = pack * N - Window<N, int>(row, 0).lead;
    const auto values = Pack<T>::load(tile + unsigned(y) / N * plane.packPitch + unsigned(y) % N * plane.pitch + x);
    if (x >= begin && x + N <= end) {
      values.store(row + x);
    } else {
#pragma unroll
      for (int j = 0; j < N; ++j) {
        if (x + j >= begin && x + j < end) row[x + j] = values[j];
      }
    }
  }
}

template <class T>
void launchRagged(Stream& stream, const Copy& copy, const Layout<2>& layout, int dim) {
  constexpr int N = kPackLength<T>;
  // Tiles of about equal size, up to a cache line high, each with as many columns as its threads can read.
  const int64_t allDown = divideUp(layout.shape[dim], N), down = divideUp(allDown, kPacksPerLine);
  const int packsDown = int(divideUp(allDown, down)), mostAcross = kReads * kBlock / packsDown / N - 1;
  const int64_t allAcross = divideUp(layout.shape[0] + N - 1, N), across = divideUp(allAcross, mostAcross);
  const int packsAcross = int(divideUp(allAcross, across));
  const int pitch = (packsAcross + 1) * N + int(layout.strides[kTo][dim] & (N - 1));
  // An odd number of packs spreads a warp's writes over the banks.
  const int packPitch = N * (pitch | 1);
  const bool downFirst = down < across;
  const RaggedPlane plane{layout.shape[0],
                          layout.shape[dim],
                          layout.strides[kTo][dim],
                          layout.strides[kFrom][0],
                          Divider<int32_t>(packsDown),
                          Divider<int32_t>(packsAcross),
                          pitch,
                          packPitch,
                          downFirst,
                          Divider<int32_t>(downFirst ? down : across),
                          Divider<int32_t>(downFirst ? across : down)};
  const Layout<2> batches = batchOf(layout, dim);
  const Grid grid{across * down * batches.size, kBlock, (packsDown * packPitch + N) * int(sizeof(T))};
  launch(stream, transposeRagged<T>, grid, copy.destination.as<T>(), copy.source.as<const T>(), plane,
         Indexer<2, int64_t>(batches));
}

}  // namespace

bool copyByRaggedTiles(Stream& stream, const Copy& copy, const Layout<2>& layout, int dim) {
  const int bytes = sizeOf(copy.source.dtype), packLength = kPackBytes / bytes;
  const int64_t height = layout.shape[dim];
  if (!copy.movesBitsOnly() || (bytes != 2 && bytes != 4) || layout.shape[0] < 512) return false;
  // Tuned on an H200, against the kernels for few channels and for fixed tiles.
  const bool readsPacks = runsAreWholePacks(layout, kFrom, dim, copy.source, packLength);
  const auto writes = [&](int length) { return runsAreWholePacks(layout, kTo, 0, copy.destination, length); };
  if (bytes == 4) {
    if (height <= kMostChannels || height >= 128 || (readsPacks && writes(packLength))) return false;
    return launchRagged<uint32_t>(stream, copy, layout, dim), true;
  }
  if (height <= (writes(packLength) ? kMostChannels : 12) || (readsPacks && writes(2))) return false;
  return launchRagged<uint16_t>(stream, copy, layout, dim), true;
}

}  // namespace warpstep::cuda
