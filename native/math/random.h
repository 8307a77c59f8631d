// Counter-based random numbers: each value is a function of a seed, the draw's position and the element's index.
#pragma once

#include "math/box_muller.h"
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

// a × b modulo 2^64. A GPU takes three instructions for it as one chain, where the compiler's own form takes four.
WS_INLINE uint64_t wrappingProduct(uint64_t a, uint64_t b) {
#ifdef __CUDA_ARCH__
  uint64_t product;
  asm("{ .reg .u64 wide; .reg .u32 low, high;"
      "  mul.wide.u32 wide, %1, %3; mov.b64 {low, high}, wide;"
      "  mad.lo.u32 high, %1, %4, high; mad.lo.u32 high, %2, %3, high; mov.b64 %0, {low, high}; }"
      : "=l"(product)
      : "r"(uint32_t(a)), "r"(uint32_t(a >> 32)), "r"(uint32_t(b)), "r"(uint32_t(b >> 32)));
  return product;
#else
  return a * b;
#endif
}

constexpr uint64_t kSplitMixIncrement = 0x9e3779b97f4a7c15;

// SplitMix64's output function, but for its last step.
WS_INLINE uint64_t nearlyScramble(uint64_t x) {
  x = wrappingProduct(x ^ x >> 30, 0xbf58476d1ce4e5b9);
  return wrappingProduct(x ^ x >> 27, 0x94d049bb133111eb);
}

WS_INLINE uint64_t scramble(uint64_t x) {
  x = nearlyScramble(x);
  return x ^ x >> 31;
}

// A group of normal values, from two outputs of SplitMix64 each. Without Exact they skip its last step, which moves a
// fraction by under 2^-31. That is lost in rounding unless the radius's fraction is within 2^-20 of 0 or 1, and then
// this returns false.
template <bool Exact, class W>
WS_INLINE bool drawFromSplitMix(uint64_t state, W* values) {
  bool isGood = true;
#pragma unroll
  for (int i = 0; i < kRandomGroup; ++i, state += 2 * kSplitMixIncrement) {
    const uint64_t next = state + kSplitMixIncrement;
    const uint64_t radius = Exact ? scramble(state) : nearlyScramble(state);
    const uint64_t turn = Exact ? scramble(next) : nearlyScramble(next);
    if constexpr (sizeof(W) == sizeof(double)) {
      values[i] = boxMullerInDouble(radius, turn).cosine;
    } else {
      const float wrapped = float(int64_t(Exact ? radius | 0x7ff : radius)) * 0x1p-64f;
      isGood &= Exact || fabsf(wrapped) > 0x1p-20f;
      values[i] = boxMullerInFloat(wrapped, int32_t(turn >> 32)).cosine;
    }
  }
  return isGood;
}

// SeededNormal is `randn` with a seed, whose values programs rely on. It takes two SplitMix64 outputs for each.
WS_NAMED_ENUM(Distribution, Uniform, Normal, SeededNormal)

// One group's values, computed in W.
template <Distribution Kind, class W>
WS_INLINE void drawGroup(DrawKey key, uint64_t group, W* values) {
  constexpr bool kDouble = sizeof(W) == sizeof(double);
  if constexpr (Kind == Distribution::SeededNormal) {
    const uint64_t state = scramble(key.seed + kSplitMixIncrement) + 2 * kRandomGroup * kSplitMixIncrement * group;
#ifdef __CUDA_ARCH__
    // A GPU is bound by these shifts and XORs.
    if (!kDouble && drawFromSplitMix<false>(state, values)) return;
#endif
    drawFromSplitMix<true>(state, values);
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
