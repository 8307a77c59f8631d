#pragma once

#include "cuda/kernel/reduce.cuh"

namespace warpstep::cuda {

template <class Owner>
__global__ void finishTotal(Owner owner, const double* partials, int64_t count) {
  awaitEarlierKernels();
  const double total = sumPartials(partials, count);
  if (threadIdx.x == 0) owner.storeTotal(total);
}

// One number summed over a whole grid and handed to `owner.storeTotal`: each block leaves its part, and a second
// kernel adds those in order. A grid of one block needs no second kernel.
struct GridTotal {
  double* partials;
  int64_t blocks;

  GridTotal(Stream& stream, int64_t blocks) : partials(stream.scratch<double>(blocks)), blocks(blocks) {}

  // Every thread calls it, once.
  template <class Owner, class T>
  WS_DEVICE void add(const Owner& owner, T value) const {
    value = reduceBlock(value);
    if (threadIdx.x != 0) return;
    if (blocks == 1)
      owner.storeTotal(double(value));
    else
      partials[blockIdx.x] = double(value);
  }

  template <class Owner>
  void finish(Stream& stream, const Owner& owner) const {
    if (blocks > 1) launch(stream, finishTotal<Owner>, {1, threadsToSum(blocks)}, owner, partials, blocks);
  }
};

}  // namespace warpstep::cuda
