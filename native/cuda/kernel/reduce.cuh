// Reductions in a fixed order. Every thread that takes part gets the result.
#pragma once

#include "cuda/kernel/launch.cuh"

namespace warpstep::cuda {

constexpr unsigned kAllLanes = 0xffffffff;

struct Plus {
  template <class T>
  WS_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Maximum {
  template <class T>
  WS_DEVICE T operator()(T a, T b) const {
    return fmax(a, b);
  }
};

template <class T>
WS_DEVICE T shuffleXor(T value, int distance) {
  struct Words {
    uint32_t at[sizeof(T) / 4];
  };
  auto words = bitCast<Words>(value);
#pragma unroll
  for (auto& word : words.at) word = __shfl_xor_sync(kAllLanes, word, distance);
  return bitCast<T>(words);
}

// Within each aligned group of `lanes`, a power of two. The whole warp must call it.
template <class T, class Combine = Plus>
WS_DEVICE T reduceLanes(T value, int lanes = kWarp, Combine combine = {}) {
  for (int distance = lanes / 2; distance > 0; distance /= 2) value = combine(value, shuffleXor(value, distance));
  return value;
}

// The block is a power of two of warps.
template <class T, class Combine = Plus>
WS_DEVICE T reduceBlock(T value, Combine combine = {}) {
  struct alignas(T) Slot {
    char bytes[sizeof(T)];
  };
  __shared__ Slot perWarp[kWarp];
  const int warps = blockDim.x / kWarp;
  value = reduceLanes(value, kWarp, combine);
  if (threadIdx.x % kWarp == 0) perWarp[threadIdx.x / kWarp] = bitCast<Slot>(value);
  __syncthreads();
  value = bitCast<T>(perWarp[threadIdx.x & (warps - 1)]);
  __syncthreads();  // or the next call could overwrite a slot that is still to be read
  return reduceLanes(value, warps, combine);
}

WS_DEVICE double sumPartials(const double* partials, int64_t count) {
  double sum = 0;
#pragma unroll 8
  for (int64_t i = threadIdx.x; i < count; i += blockDim.x) sum += partials[i];
  return reduceBlock(sum);
}

inline int threadsToSum(int64_t count) { return powerOfTwoAtLeast(count / 2, kWarp, 1024); }

}  // namespace warpstep::cuda
