// Nearest-neighbour resizing along one dim, by PyTorch's rule.
#pragma once

#include "math/portable.h"

namespace warpstep {

struct NearestAxis {
  // Up to here a float holds every index.
  static constexpr int64_t kMaxExtent = 1 << 24;

  int32_t inputs, outputs;
  float scale;

  NearestAxis(int64_t inputs, int64_t outputs)
      : inputs(int32_t(inputs)), outputs(int32_t(outputs)), scale(float(inputs) / float(outputs)) {}

  // The usual case, which needs no conversion to float and back.
  WS_INLINE bool doubles() const { return outputs == 2 * inputs; }

  WS_INLINE int32_t sourceOf(int32_t output) const {
    if (doubles()) return output >> 1;
    const int32_t source = int32_t(float(output) * scale);
    return source < inputs ? source : inputs - 1;
  }

  // The first output whose source is `input` or a later one. The outputs that read `input` end where the next one's
  // begin. The estimate is corrected against sourceOf, so that the gradient agrees with it under any rounding.
  WS_INLINE int32_t firstReaderOf(int32_t input) const {
    if (doubles()) return 2 * input;
    if (input >= inputs) return outputs;
    int32_t output = int32_t(fminf(float(input) / scale, float(outputs)));
    while (output > 0 && sourceOf(output - 1) >= input) --output;
    while (output < outputs && sourceOf(output) < input) ++output;
    return output;
  }
};

}  // namespace warpstep
