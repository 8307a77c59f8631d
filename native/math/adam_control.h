// The decisions of an optimizer step, made on the device so that the host never waits and a graph can replay them.
#pragma once

#include "math/adam.h"
#include "math/fault.h"

namespace warpstep {

// A float64 tensor, in the order of lib/optim/control.ts.
struct AdamCounters {
  double steps, skippedSteps, skipsInARow, stepsSinceRescale, publishedE5M2, gradNorm;
};

// An int32 tensor, in the order of lib/optim/control.ts.
struct AdamFlags {
  int32_t skipped;
  // Set by whatever writes a 16-bit value; the second, for good, where writes cannot be seen.
  int32_t valuesWritten, valuesUnwatched;
};

struct AdamControl {
  AdamRule rule;
  int32_t groupCount;
  const AdamSettings* groups;
  AdamCounters* counters;
  Dense lossScale;
  double maxGradNorm;      // infinite for no clipping
  int64_t growthInterval;  // 0 for a fixed loss scale
  bool skipNonFinite, publishesE5M2;
  AdamFlags* flags;
  // Optional; set if a collective failed, so that the gradients mean nothing.
  const int32_t* abandoned;
  FaultSink faults;

  static constexpr double kSkipsUntilDiverged = 100;
  // Both a scale and its reciprocal stay normal float32 numbers.
  static constexpr double kSmallestScale = 0x1p-126, kLargestScale = 0x1p126;

  WS_INLINE bool needsNorm() const { return skipNonFinite || maxGradNorm < INFINITY; }
  WS_INLINE double scale() const { return WideFloats::load<double>(lossScale.data, lossScale.dtype, 0); }

  // Advances the counters and the loss scale. `sumOfSquares` is of the unscaled gradients, if needsNorm().
  WS_INLINE AdamDecision decide(double sumOfSquares) const {
    if (abandoned && *abandoned) {
      flags->skipped = 1;
      return {1, 0, true, false, false};
    }
    AdamCounters now = *counters;
    const double oldScale = scale(), norm = sqrt(sumOfSquares);
    const bool skip = skipNonFinite && !(norm < INFINITY), expectE5M2 = now.publishedE5M2 != 0;
    const double clip = maxGradNorm / (norm + 1e-6);
    if (needsNorm()) now.gradNorm = norm;
    if (skip) {
      now.skippedSteps += 1;
      now.skipsInARow += 1;
      now.stepsSinceRescale = 0;
      if (fmod(now.skipsInARow, kSkipsUntilDiverged) == 0) {
        faults.raise(FaultKind::Diverged, 0, convert<int64_t>(now.skipsInARow), 0);
      }
    } else {
      now.steps += 1;
      now.skipsInARow = 0;
      now.stepsSinceRescale += 1;
      now.publishedE5M2 = publishesE5M2;
    }
    if (growthInterval > 0 && (skip || now.stepsSinceRescale >= double(growthInterval))) {
      now.stepsSinceRescale = 0;
      const double next = skip ? oldScale / 2 : oldScale * 2;
      if (next >= kSmallestScale && next <= kLargestScale) WideFloats::store(lossScale.data, lossScale.dtype, 0, next);
    }
    *counters = now;
    const bool valuesWritten = flags->valuesWritten || flags->valuesUnwatched;
    flags->skipped = skip;
    if (!skip) flags->valuesWritten = 0;
    return {now.steps, (maxGradNorm < INFINITY && !(clip >= 1) ? clip : 1) / oldScale, skip, valuesWritten, expectE5M2};
  }

  WS_INLINE AdamPlan plan(AdamDecision decision, int32_t group) const {
    return planAdam(rule, groups[group], decision);
  }
};

// The same for apex's single steps, whose caller keeps the count.
struct AdamRequest {
  AdamAction action;
  AdamRule rule;
  AdamSettings settings;  // but for lr
  Scalar lr, step, gradScale;
  // Optional. A step is skipped if it is set, an undo is skipped unless it is, and a reversible step sets it.
  Dense flag;
  FaultSink faults;

  WS_INLINE AdamPlan plan() const {
    const bool flagged = flag && *flag.as<int32_t>() != 0;
    bool skip = action == AdamAction::Step ? flagged : action == AdamAction::Undo && flag && !flagged;
    const double count = step.get<double>();
    if (!skip && !(count >= 1)) {
      faults.raise(FaultKind::AdamStep, 0, convert<int64_t>(count), 0);
      skip = true;
    }
    AdamSettings now = settings;
    now.lr = lr.get<double>();
    return planAdam(rule, now, {count, 1 / gradScale.get<double>(), skip, true, false});
  }

  // For an entry in which a reversible step left an element alone.
  WS_INLINE void markOverflow(const AdamEntry& entry) const {
    if (flag) *flag.as<int32_t>() = 1;
    if (entry.copy) AdamCopies::store(entry.copy, entry.copyType, 0, float(INFINITY));
  }
};

}  // namespace warpstep
