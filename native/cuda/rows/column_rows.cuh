// Rows along a middle dim, such as the classes of each pixel. It is neighbouring rows that are consecutive in memory,
// so each row gets one thread.
#pragma once

#include "cuda/rows/tiles.cuh"

namespace warpstep::cuda {

// Straight from global memory.
template <class Body, class T = typename Body::Element>
__global__ void __launch_bounds__(kBlock, sizeof(T) == 8 ? 2 : 3)
    visitColumns(Body body, RowsOf<Body> rows, Divider<int64_t> inner) {
  awaitEarlierKernels();
  const int64_t index = int64_t(blockIdx.x) * kBlock + threadIdx.x;
  const auto [slab, column] = inner(index);
  if (slab >= rows.outer) return;
  const T* inputs[Body::kInputs];
#pragma unroll
  for (int i = 0; i < Body::kInputs; ++i) inputs[i] = rows.inputs[i] + slab * rows.outerStrides[i] + column;
  const ElementRow<T, Body::kInputs, uint64_t, (sizeof(T) < 8 ? 6 : 4) / Body::kInputs, false> row(
      RowGroup(1), inputs, uint32_t(rows.length), uint32_t(rows.inner), body.padding());
  body(row, RowTask{index, 0, true}, rows.out + slab * rows.length * rows.inner + column);
}

// Single 16-bit elements cannot keep the bus busy, so they go through a tile in shared memory. It is `width`
// neighbouring rows of one slab, which makes `length` runs of packs.
template <class Body, class T = typename Body::Element>
__global__ void __launch_bounds__(kBlock, blocksAtOnce(6, kBlock))
    visitColumnTiles(Body body, RowsOf<Body> rows, Divider<int32_t> tilesPerSlab, int width) {
  awaitEarlierKernels();
  constexpr int V = kPackLength<T>;
  const auto place = tilesPerSlab(blockIdx.x);
  const int64_t slab = place.quotient, first = int64_t(place.remainder) * width;
  const int length = int(rows.length), count = int(min(int64_t(width), rows.inner - first));
  const RowTile<Body> tile{
      reinterpret_cast<T*>(dynamicShared()), slab * rows.inner + first, count, length, 1, width, length * width};
  // A warp for each run.
  const auto forEachPack = [&](auto move) {
#pragma unroll 1
    for (int run = threadIdx.x / kWarp; run < length; run += kBlock / kWarp) {
#pragma unroll 1
      for (int at = threadIdx.x % kWarp * V; at < count; at += kWarp * V)
        move(run * width + at, run * rows.inner + first + at);
    }
  };
  forEachPack([&](int inTile, int64_t inSlab) {
#pragma unroll
    for (int i = 0; i < Body::kInputs; ++i)
      __pipeline_memcpy_async(tile.input(i) + inTile, rows.inputs[i] + slab * rows.outerStrides[i] + inSlab,
                              kPackBytes);
  });
  finishStaging();
  __syncthreads();
  tile.template visit<StagedRowOf<Body>>(body, RowGroup(1), kBlock);
  __syncthreads();
  T* const out = rows.out + slab * rows.inner * length;
  forEachPack([&](int inTile, int64_t inSlab) { Pack<T>::load(tile.input(0) + inTile).store(out + inSlab); });
}

template <class Body>
void forEachColumn(Stream& stream, const Body& body, const RowsOf<Body>& rows) {
  if constexpr (sizeof(*rows.out) == 2) {
    const int64_t roundBytes = kBlock * rows.length * sizeof(*rows.out) * Body::kInputs;
    if (roundBytes < kDefaultSharedBytes && rows.inner >= kBlock && rows.inner % rows.V == 0 && rows.areWhole()) {
      const int rounds =
          int(std::clamp<int64_t>(kRowTileBytes / roundBytes, 1, std::min<int64_t>(4, rows.inner / kBlock)));
      const Divider<int32_t> tilesPerSlab(divideUp(rows.inner, rounds * kBlock));
      return launch(stream, visitColumnTiles<Body>,
                    {rows.outer * tilesPerSlab.divisor, kBlock, rounds * int(roundBytes)}, body, rows, tilesPerSlab,
                    rounds * kBlock);
    }
  }
  launch(stream, visitColumns<Body>, {divideUp(rows.outer * rows.inner, kBlock)}, body, rows,
         Divider<int64_t>(rows.inner));
}

}  // namespace warpstep::cuda
