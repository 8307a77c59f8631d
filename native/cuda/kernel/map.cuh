// The loop of every kernel that turns contiguous inputs into one contiguous output.
#pragma once

#include "cuda/kernel/pack.cuh"

namespace warpstep::cuda {

// A Map has:
//   kLength             elements per pack
//   out                 the output array
//   load<Aligned>(first, count)   its inputs' packs
//   operator()(packs)   the output's pack
template <class Map, bool Aligned, int Unroll>
__global__ void __launch_bounds__(kBlock) mapPacks(Map map, Window<Map::kLength> window) {
  const int64_t base = int64_t(blockIdx.x) * (kBlock * Unroll) + threadIdx.x;
  decltype(map.template load<Aligned>(0, 0)) inputs[Unroll];
#pragma unroll
  for (int i = 0; i < Unroll; ++i) {
    const auto span = window.template span<Aligned>(base + i * kBlock);
    inputs[i] = map.template load<Aligned>(span.first, span.count);
  }
#pragma unroll
  for (int i = 0; i < Unroll; ++i) {
    const auto span = window.template span<Aligned>(base + i * kBlock);
    map(inputs[i]).template store<Aligned>(map.out + span.first, span.count);
  }
}

template <class Map>
void mapContiguous(Stream& stream, const Map& map, int64_t size, bool inputsAligned) {
  const Window<Map::kLength> window(map.out, size);
  const auto run = [&](auto kernel, int unroll) { launch(stream, kernel, {divideUp(window.packs(), kBlock * unroll)}, map, window); };
  const int unroll = tune("T_MAP", 2);
  if (!inputsAligned || !window.isWhole()) run(mapPacks<Map, false, 2>, 2);
  else if (unroll == 1) run(mapPacks<Map, true, 1>, 1);
  else if (unroll == 2) run(mapPacks<Map, true, 2>, 2);
  else run(mapPacks<Map, true, 4>, 4);
}

}  // namespace warpstep::cuda
