// One element of a copy between any two dtypes.
#pragma once

#include "math/dtype.h"

namespace warpstep {

// Lazy conjugation and negation, source's and destination's combined.
struct SignFlips {
  bool real = false, imaginary = false;

  WS_INLINE bool any() const { return real || imaginary; }
};

// Negation commutes with rounding but not with wrapping, so it is applied on whichever side is a float.
template <class To, class From>
WS_INLINE To convertFlipped(From x, SignFlips flips) {
  if constexpr (std::is_same_v<From, Complex64>) {
    return convert<To>(Complex64{flips.real ? -x.re : x.re, flips.imaginary ? -x.im : x.im});
  } else if constexpr (std::is_same_v<From, float>) {
    return convert<To>(flips.real ? -x : x);
  } else if constexpr (std::is_same_v<To, float> || std::is_same_v<To, Complex64>) {
    return convertFlipped<To>(convert<float>(x), flips);
  } else {
    return convert<To>(x);
  }
}

}  // namespace warpstep
