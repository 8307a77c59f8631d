#pragma once

#include "math/portable.h"

namespace warpstep {

// By Horner's rule.
template <class W, int Count>
WS_INLINE W polynomial(W x, const W (&fromHighest)[Count]) {
  W sum = fromHighest[0];
#pragma unroll
  for (int i = 1; i < Count; ++i) sum = sum * x + fromHighest[i];
  return sum;
}

}  // namespace warpstep
