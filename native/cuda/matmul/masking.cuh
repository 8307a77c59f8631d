#pragma once

#include "cuda/kernel/pack.cuh"

namespace warpstep::cuda {

// The pack's first `count` elements, and zeros after them.
WS_DEVICE Pack<uint16_t> firstOf(Pack<uint16_t> pack, int count) {
#pragma unroll
  for (int word = 0; word < pack.kWords; ++word)
    pack.words[word] &= count > 2 * word + 1 ? ~0u : count > 2 * word ? 0xffff : 0;
  return pack;
}

}  // namespace warpstep::cuda
