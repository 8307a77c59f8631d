// What a residual connection adds to batch norm, a pack at a time: the ReLU's mask going forward, and going backward
// the gradient that two branches hand over.
#pragma once

#include "cuda/kernel/pack.cuh"
#include "math/batch_norm.h"

namespace warpstep::cuda {

static_assert(kBytesPerMaskByte == kPackBytes);

// Applies the ReLU, and returns the pack's byte of the mask.
template <class W, int N>
WS_DEVICE uint8_t activatePack(W (&values)[N], bool relu) {
  unsigned bits = 0;
#pragma unroll
  for (int j = 0; j < N; ++j) {
    bits |= unsigned(passesRelu(values[j])) << j;
    values[j] = rectifyIf(values[j], relu);
  }
  return uint8_t(bits);
}

// first + second where `bits` has a 1, and 0 elsewhere.
template <class T>
WS_DEVICE Pack<T> mergePacks(const Pack<T>& first, const Pack<T>& second, unsigned bits) {
  using W = Wide<T>;
  W sums[kPackLength<T>];
#pragma unroll
  for (int j = 0; j < kPackLength<T>; ++j)
    sums[j] = bits >> j & 1 ? convert<W>(first[j]) + convert<W>(second[j]) : W(0);
  return Pack<T>::of(sums);
}

}  // namespace warpstep::cuda
