#pragma once

#include "math/portable.h"

namespace warpstep {

// A window that slides along one dim of an image, for convolution and pooling.
struct SlidingWindow {
  int32_t input, output, size, stride, padding, dilation;

  // Where tap number `tap` of output `place` lies in the input. It is outside [0, input) in the padding.
  WS_INLINE int32_t at(int32_t place, int32_t tap) const { return place * stride - padding + tap * dilation; }
  WS_INLINE bool isInside(int32_t position) const { return uint32_t(position) < uint32_t(input); }
};

}  // namespace warpstep
