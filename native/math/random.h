// Counter-based random numbers: each value is a function of a seed, the draw's position and the element's index.
#pragma once

#include "math/fast.h"
#include "math/named_enum.h"

namespace warpstep {

// A generator's state, as it lies in memory. Each call that draws from it takes one position.
struct DrawKey {
  uint64_t seed, position;
};

// Values are made in groups of four neighbouring elements, one from each word of a Philox block.
constexpr int kRandomGroup = 4;

struct RandomWords {
  uint32_t at[kRandomGroup];
};

// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), keyed by the seed. Its counter is (group, position).
WS_INLINE RandomWords philox(DrawKey key, uint64_t group) {
  uint32_t a = uint32_t(group), b = uint32_t(group >> 32), c = uint32_t(key.position), d = uint32_t(key.position >> 32);
  uint32_t lowKey = uint32_t(key.seed), highKey = uint32_t(key.seed >> 32);
#pragma unroll
  for (int round = 0; round < 10; ++round, lowKey += 0x9e3779b9, highKey += 0xbb67ae85) {
    const uint64_t first = uint64_t(a) * 0xd2511f53, second = uint64_t(c) * 0xcd9e8d57;
    a = uint32_t(second >> 32) ^ b ^ lowKey;
    b = uint32_t(second);
    c = uint32_t(first >> 32) ^ d ^ highKey;
    d = uint32_t(first);
  }
  return {{a, b, c, d}};
}

// SplitMix64's output function.
WS_INLINE uint64_t scramble(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

template <class W>
struct NormalPair {
  W cosine, sine;
};

// The Box-Muller transform of two fractions, each given by its leading bits.
WS_INLINE NormalPair<double> boxMullerInDouble(uint64_t radiusBits, uint64_t turnBits) {
  const double radius = sqrt(-2 * log(double((radiusBits >> 11) + 1) * 0x1p-53));
  const double angle = 6.283185307179586 * (double(turnBits >> 11) * 0x1p-53);
  return {radius * cos(angle), radius * sin(angle)};
}

// The same in float. The fractions come wrapped into [-1/2, 1/2), where one just below 1 keeps its precision.
// `wrapped` is not 0, and `turn` is in units of 2^-32.
WS_INLINE NormalPair<float> boxMullerInFloat(float wrapped, int32_t turn) {
  // The GPU's logarithm has no relative accuracy near 1, so a series stands in for it there.
  const float series = wrapped * (1 - wrapped * (1.f / 2 - wrapped * (1.f / 3 - wrapped * (1.f / 4))));
  const float logarithm = fast::log(wrapped < 0 ? 1 + wrapped : wrapped);
  const float square = -2 * ((wrapped < 0) & (wrapped > -1.f / 32) ? series : logarithm);
  const float angle = float(turn) * (6.28318531f * 0x1p-32f);
#ifdef __CUDA_ARCH__
  float radius;
  asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(radius) : "f"(square));
  return {radius * __cosf(angle), radius * __sinf(angle)};
#else
  return {sqrtf(square) * cosf(angle), sqrtf(square) * sinf(angle)};
#endif
}

// SeededNormal is `randn` with a seed, whose values programs rely on. It takes two SplitMix64 outputs for each.
WS_NAMED_ENUM(Distribution, Uniform, Normal, SeededNormal)

// One group's values, computed in W.
template <Distribution Kind, class W>
WS_INLINE void drawGroup(DrawKey key, uint64_t group, W* values) {
  constexpr bool kDouble = sizeof(W) == sizeof(double);
  if constexpr (Kind == Distribution::SeededNormal) {
    constexpr uint64_t kIncrement = 0x9e3779b97f4a7c15;
    uint64_t state = scramble(key.seed + kIncrement) + 2 * kRandomGroup * kIncrement * group;
#pragma unroll
    for (int i = 0; i < kRandomGroup; ++i, state += 2 * kIncrement) {
      const uint64_t radius = scramble(state), turn = scramble(state + kIncrement);
      if constexpr (kDouble)
        values[i] = boxMullerInDouble(radius, turn).cosine;
      else
        values[i] = boxMullerInFloat(float(int64_t(radius | 0x7ff)) * 0x1p-64f, int32_t(turn >> 32)).cosine;
    }
  } else {
    // A double takes its lower bits from a second block, whose counter no group has.
    const RandomWords high = philox(key, group), low = kDouble ? philox(key, ~group) : RandomWords{};
    const auto bitsAt = [&](int i) { return uint64_t(high.at[i]) << 32 | low.at[i]; };
#pragma unroll
    for (int i = 0; i < kRandomGroup; ++i) {
      if constexpr (Kind == Distribution::Uniform) {
        values[i] = kDouble ? W(bitsAt(i) >> 11) * W(0x1p-53) : W(high.at[i] >> 8) * W(0x1p-24);
      } else if (i % 2 == 0) {
        NormalPair<W> pair;
        if constexpr (kDouble)
          pair = boxMullerInDouble(bitsAt(i), bitsAt(i + 1));
        else
          pair = boxMullerInFloat((float(int32_t(high.at[i])) + 0.5f) * 0x1p-32f, int32_t(high.at[i + 1]));
        values[i] = pair.cosine;
        values[i + 1] = pair.sine;
      }
    }
  }
}

}  // namespace warpstep
