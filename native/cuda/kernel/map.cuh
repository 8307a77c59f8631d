// The loop of every kernel that turns contiguous inputs into one contiguous output.
#pragma once

#include "cuda/kernel/pack.cuh"

namespace warpstep::cuda {

constexpr int kMapUnroll = 2;

// A Map has:
//   kLength             elements per pack
//   out                 the output array
//   load<Aligned>(first, count)   its inputs' packs
//   operator()(packs)   the output's pack
template <class Map, bool Aligned>
__global__ void __launch_bounds__(kBlock) mapPacks(Map map, Window<Map::kLength> window) {
  awaitEarlierKernels();
  const int64_t base = int64_t(blockIdx.x) * (kBlock * kMapUnroll) + threadIdx.x;
  decltype(map.template load<Aligned>(0, 0)) inputs[kMapUnroll];
#pragma unroll
  for (int i = 0; i < kMapUnroll; ++i) {
    const auto span = window.template span<Aligned>(base + i * kBlock);
    inputs[i] = map.template load<Aligned>(span.first, span.count);
  }
#pragma unroll
  for (int i = 0; i < kMapUnroll; ++i) {
    const auto span = window.template span<Aligned>(base + i * kBlock);
    map(inputs[i]).template store<Aligned>(map.out + span.first, span.count);
  }
}

template <class Map>
void mapContiguous(Stream& stream, const Map& map, int64_t size, bool inputsAligned) {
  const Window<Map::kLength> window(map.out, size);
  launch(stream, inputsAligned && window.isWhole() ? mapPacks<Map, true> : mapPacks<Map, false>,
         {divideUp(window.packs(), kBlock * kMapUnroll)}, map, window);
}

}  // namespace warpstep::cuda
