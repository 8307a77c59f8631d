// Thread-block clusters: from Hopper on, neighbouring blocks can run together and read each other's shared memory.
#pragma once

#include "cuda/kernel/reduce.cuh"

namespace warpstep::cuda {

// Launches overlap only where the loaded code is for Hopper or later, which is what clusters need too.
inline int mostClusterBlocks(const Stream& stream) { return stream.properties().overlapsLaunches ? 8 : 1; }

// `clusterBlocks` is a power of two that divides the grid.
template <class... Parameters, class... Arguments>
void launchClusters(Stream& stream, void (*kernel)(Parameters...), Grid grid, int clusterBlocks,
                    const Arguments&... arguments) {
  if (clusterBlocks == 1) return launch(stream, kernel, grid, arguments...);
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeClusterDimension;
  attributes[0].val.clusterDim = {unsigned(clusterBlocks), 1, 1};
  attributes[1].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[1].val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{
      dim3(unsigned(grid.blocks)), dim3(grid.threads), size_t(grid.sharedBytes), stream.handle(), attributes, 2};
  check(tryLaunch(config, kernel, arguments...));
}

// Hands each lane the value of the block whose rank is the lane's number modulo `clusterBlocks`, so that a warp can
// combine them by shuffles. It is a barrier for the cluster, all of whose threads must call it.
template <class T>
WS_DEVICE T gatherFromCluster(T value, [[maybe_unused]] int clusterBlocks) {
#if __CUDA_ARCH__ >= 900
  struct alignas(T) Slot {
    uint32_t words[sizeof(T) / 4];
  };
  __shared__ Slot own;
  if (threadIdx.x == 0) own = bitCast<Slot>(value);
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
  const Slot* other;
  asm volatile("mapa.u64 %0, %1, %2;" : "=l"(other) : "l"(&own), "r"(threadIdx.x & (clusterBlocks - 1)) : "memory");
  Slot theirs = *other;
  // No block may exit, or reuse its slot, while another reads it. A shuffle waits for the read, for less than a fence.
#pragma unroll
  for (uint32_t& word : theirs.words) word = __shfl_xor_sync(kAllLanes, word, kWarp / 2);
  asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
  value = bitCast<T>(theirs);
#endif
  return value;
}

// Combines one value for each block, in a fixed order.
template <class T, class Combine = Plus>
WS_DEVICE T reduceCluster(T value, int clusterBlocks, Combine combine = {}) {
  return clusterBlocks == 1 ? value : reduceLanes(gatherFromCluster(value, clusterBlocks), clusterBlocks, combine);
}

}  // namespace warpstep::cuda
