#pragma once

#include "core/dispatch.h"
#include "core/ops/op.h"
#include "math/random.h"

namespace warpstep {

// Where an op's DrawKey comes from.
struct RandomSource {
  // Null for position 0 of `seed`.
  DrawKey* state;
  // With a state, this is the subsequence.
  uint64_t seed;
  // Whether the state then moves on. Dropout's backward pass repeats an earlier draw, and does not.
  bool advances;

  WS_INLINE DrawKey key() const {
    return state ? DrawKey{state->seed ^ scramble(seed), state->position} : DrawKey{seed, 0};
  }
  // Once the whole draw is made.
  WS_INLINE void advance() const {
    if (advances) ++state->position;
  }
};

struct RandomFill {
  RandomSource source;
  Distribution distribution;
  int64_t count;
  Dense out;
  double deviation;  // of the normal distributions

  // The values of one group, before they are rounded to T.
  template <Distribution Kind, class T, class W>
  WS_INLINE void draw(DrawKey key, int64_t group, W* values) const {
    // Rounding must not carry a uniform value up to 1.
    constexpr W kBelowOne = std::is_same_v<T, Half> ? 1 - 0x1p-11 : 1 - 0x1p-8;
    drawGroup<Kind>(key, group, values);
#pragma unroll
    for (int i = 0; i < kRandomGroup; ++i) {
      if constexpr (Kind != Distribution::Uniform)
        values[i] *= W(deviation);
      else if constexpr (kIsNarrowFloat<T>)
        values[i] = fmin(values[i], kBelowOne);
    }
  }

  // Calls fn(tag, kind) with the output's type and the distribution as constants.
  template <class Fn>
  void withTypes(Fn fn) const {
    dispatch(Floats{}, out.dtype, [&](auto tag) {
      if (distribution == Distribution::Uniform)
        fn(tag, std::integral_constant<Distribution, Distribution::Uniform>{});
      else if (distribution == Distribution::Normal)
        fn(tag, std::integral_constant<Distribution, Distribution::Normal>{});
      else
        fn(tag, std::integral_constant<Distribution, Distribution::SeededNormal>{});
    });
  }

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

struct Dropout {
  RandomSource source;
  int64_t count;
  Dense x, out;
  // An element is dropped if its random word is below this.
  uint32_t threshold;
  double scale;
  // Optional. It gets the key that was used, from which the backward pass makes the same mask.
  DrawKey* usedKey;

  // Multiplies the values of one group by their mask.
  template <class W>
  WS_INLINE void apply(DrawKey key, int64_t group, W* values) const {
    const RandomWords words = philox(key, group);
#pragma unroll
    for (int i = 0; i < kRandomGroup; ++i) values[i] *= words.at[i] < threshold ? W(0) : W(scale);
  }

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

}  // namespace warpstep
