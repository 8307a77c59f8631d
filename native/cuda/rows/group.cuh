// The threads that share a row: a power of two of a warp's lanes, or a block of whole warps.
#pragma once

#include "cuda/kernel/cluster.cuh"

namespace warpstep::cuda {

struct RowGroup {
  // Enough for what `reduce` and `reduceCluster` declare.
  static constexpr int kSharedBytes = 1024;

  int size;
  // The bits of threadIdx.x that tell its members apart.
  int memberBits = 0;

  WS_INLINE constexpr explicit RowGroup(int size) : size(size) {
    while (1 << memberBits < size) ++memberBits;
  }

  // The smallest group of at least `threads`, up to a block of `most`.
  static RowGroup ofAtLeast(int64_t threads, int most) {
    return RowGroup(threads <= kWarp ? powerOfTwoAtLeast(threads, 1, kWarp)
                                     : int(std::min<int64_t>(roundUp(threads, kWarp), most)));
  }

  WS_DEVICE int member() const { return threadIdx.x & ((1 << memberBits) - 1); }
  WS_DEVICE int indexInBlock() const { return threadIdx.x >> memberBits; }
  WS_DEVICE int perBlock() const { return max(1, int(blockDim.x >> memberBits)); }
  WS_DEVICE int64_t indexInGrid() const { return int64_t(blockIdx.x) * perBlock() + indexInBlock(); }

  // The same group, with the compiler told that it is part of a warp.
  WS_DEVICE RowGroup withinWarp() const {
    __builtin_assume(size <= kWarp);
    return *this;
  }

  // In a fixed order. Every thread of the block must call it, and gets its group's result.
  template <class State, class Combine = Plus>
  WS_DEVICE State reduce(State state, Combine combine = {}, State neutral = {}) const {
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      if (distance >= size) return state;
      state = combine(state, shuffleXor(state, distance));
    }
    if (size <= kWarp) return state;
    __shared__ std::aligned_storage_t<sizeof(State), alignof(State)> slots[kWarp];
    State* const ofWarps = reinterpret_cast<State*>(slots);
    if (threadIdx.x % kWarp == 0) ofWarps[threadIdx.x / kWarp] = state;
    __syncthreads();
    const int lanes = (1 << memberBits) / kWarp, warp = threadIdx.x & (lanes - 1);
    state = warp * kWarp < size ? ofWarps[warp] : neutral;
    __syncthreads();  // or the next call could overwrite a slot that is still to be read
    return reduceLanes(state, lanes, combine);
  }

  Grid gridFor(int64_t groups) const {
    if (size > kWarp) return {groups, size};
    return {divideUp(groups, 4 * kWarp / size), 4 * kWarp};
  }
};

}  // namespace warpstep::cuda
