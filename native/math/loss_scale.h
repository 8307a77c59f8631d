// How a dynamic loss scale moves. Overflow and a bad batch both give gradients that are not finite, but only overflow
// is cured by a lower scale. The clean steps around a skip tell them apart: while their scaled gradients are far from
// float16's limit, one NaN is put down to its batch, and whatever longer runs of skips cost is regained.
#pragma once

#include "math/adam_records.h"
#include "math/number.h"

namespace warpstep {

struct LossScaler {
  double scale, growthInterval;
  // With this step counted, but still with the norm of the step before.
  AdamCounters& counters;

  // Both a scale and its reciprocal stay normal float32 numbers.
  static constexpr double kSmallest = 0x1p-126, kLargest = 0x1p126;
  // Under this norm, every scaled gradient is at least 16 times too small to overflow float16.
  static constexpr double kRoomyNorm = 0x1p12;
  // Activations' gradients can overflow where the parameters' have room, so each failed regain delays the next.
  static constexpr double kFirstWait = 4, kBackoff = 8;

  // The scale for the next step.
  WS_INLINE double adjust(bool skipped, double norm) const {
    // A scale that the user has written is a fresh start.
    if (scale != counters.lastScale) {
      counters.scaleToRegain = scale;
      counters.stepsSinceRescale = skipped ? 0 : 1;
      counters.regainOnTrial = 0;
    }
    return counters.lastScale = skipped ? afterSkip(norm) : afterCleanStep(norm);
  }

  WS_INLINE bool hasRoom(double norm) const { return norm * scale < kRoomyNorm; }

  WS_INLINE double afterSkip(double norm) const {
    const bool followsCleanStep = counters.skipsInARow == 1 && counters.step > 0;
    if (norm != norm && followsCleanStep && hasRoom(counters.gradNorm)) return scale;
    counters.regainAfter =
        counters.regainOnTrial != 0 ? fmin(counters.regainAfter * kBackoff, growthInterval) : kFirstWait;
    counters.regainOnTrial = 0;
    return rescale(scale / 2);
  }

  WS_INLINE double afterCleanStep(double norm) const {
    counters.scaleToRegain = hasRoom(norm) ? fmax(counters.scaleToRegain, scale) : scale;
    // A regain that has held is followed by the next at once.
    if (counters.regainOnTrial != 0) counters.regainAfter = 1;
    const bool grows = counters.stepsSinceRescale >= growthInterval;
    const bool regains = 2 * scale <= counters.scaleToRegain && counters.stepsSinceRescale >= counters.regainAfter;
    counters.regainOnTrial = regains;
    return grows || regains ? rescale(scale * 2) : scale;
  }

  WS_INLINE double rescale(double next) const {
    counters.stepsSinceRescale = 0;
    return next >= kSmallest && next <= kLargest ? next : scale;
  }
};

}  // namespace warpstep
