#pragma once

#include "math/portable.h"

namespace warpstep {

// SplitMix64's output function.
WS_INLINE uint64_t scramble(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// A standard normal value that depends only on the seed and the index, by the Box-Muller transform.
WS_INLINE double normalAt(uint64_t seed, int64_t index) {
  constexpr uint64_t kIncrement = 0x9e3779b97f4a7c15;
  const uint64_t state = scramble(seed + kIncrement) + 2 * uint64_t(index) * kIncrement;
  const double radius = double((scramble(state) >> 11) + 1) * 0x1p-53;
  const double turn = double(scramble(state + kIncrement) >> 11) * 0x1p-53;
  return sqrt(-2 * log(radius)) * cos(6.283185307179586 * turn);
}

}  // namespace warpstep
