#pragma once

#include "math/portable.h"

namespace warpstep {

// The largest value so far. As in PyTorch, NaN beats every number and the first of equals wins.
template <class T>
struct Largest {
  T value = -INFINITY;
  int32_t index = INT32_MAX;

  WS_INLINE Largest with(Largest other) const {
    const bool isNan = value != value, otherIsNan = other.value != other.value;
    if (value == other.value || (isNan && otherIsNan)) return index < other.index ? *this : other;
    return isNan || value > other.value ? *this : other;
  }
};

}  // namespace warpstep
