// The decisions of an optimizer step, made on the device so that the host never waits and a graph can replay them.
#pragma once

#include "math/adam.h"
#include "math/fault.h"
#include "math/loss_scale.h"

namespace warpstep {

// What both measuring the gradients and stepping need.
struct AdamState {
  int32_t groupCount;
  AdamGroup* groups;
  Dense lossScale;
  AdamFlags* flags;

  WS_INLINE double scale() const { return WideFloats::load<double>(lossScale.data, lossScale.dtype, 0); }
  WS_INLINE bool isFrozen(int32_t group) const { return groups[group].frozen != 0; }

  // From any number of threads at once.
  WS_INLINE void noteNonFinite(int32_t entryIndex) const {
    const int32_t mark = INT32_MAX - entryIndex;
    int32_t* first = &flags->firstNonFinite;
#ifdef __CUDA_ARCH__
    if (*first < mark) atomicMax(first, mark);
#else
    int32_t seen = 0;
    while (seen < mark && !__atomic_compare_exchange_n(first, &seen, mark, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
    }
#endif
  }
};

struct AdamControl : AdamState {
  AdamRule rule;
  AdamCounters* counters;
  double maxGradNorm;      // infinite for no clipping
  int64_t growthInterval;  // 0 for a fixed loss scale
  bool skipNonFinite, publishesE5M2;
  // Optional; set if a collective failed, so that the gradients mean nothing.
  const int32_t* abandoned;
  FaultSink faults;

  static constexpr double kSkipsUntilDiverged = 100;

  WS_INLINE bool needsNorm() const { return skipNonFinite || maxGradNorm < INFINITY; }

  // Advances the counters and the loss scale. `sumOfSquares` is of the unscaled gradients, if needsNorm().
  WS_INLINE AdamDecision decide(double sumOfSquares, const TableView<AdamEntry>& table) const {
    const AdamFlags found = *flags;
    AdamCounters now = *counters;
    const double oldScale = scale(), norm = sqrt(sumOfSquares);
    flags->firstNonFinite = 0;
    if (abandoned && *abandoned) {
      flags->skipped = 1;
      return {1, 0, true, false, false, false};
    }
    const bool skip = skipNonFinite && !(norm < INFINITY), expectE5M2 = now.publishedE5M2 != 0;
    if (skip) {
      now.skippedSteps += 1;
      now.skipsInARow += 1;
      if (fmod(now.skipsInARow, kSkipsUntilDiverged) == 0) {
        const int64_t culprit = int64_t(INT32_MAX) - found.firstNonFinite;
        raiseDiverged(now.skipsInARow, culprit < table.entryCount ? table.entries + culprit : nullptr);
      }
    } else {
      now.step += 1;
      now.skipsInARow = 0;
      now.stepsSinceRescale += 1;
      now.publishedE5M2 = publishesE5M2;
      flags->valuesWritten = 0;
    }
    if (growthInterval > 0) {
      const LossScaler scaler{oldScale, double(growthInterval), now};
      WideFloats::store(lossScale.data, lossScale.dtype, 0, scaler.adjust(skip, norm));
    } else if (skip) {
      now.stepsSinceRescale = 0;
    }
    if (needsNorm()) now.gradNorm = norm;
    *counters = now;
    flags->skipped = skip;
    const double clip = maxGradNorm / (norm + 1e-6);
    const double gradFactor = (maxGradNorm < INFINITY && !(clip >= 1) ? clip : 1) / oldScale;
    return {now.step, gradFactor, skip, found.valuesWritten || found.valuesUnwatched, expectE5M2, found.anyFrozen != 0};
  }

  // Once for each group in each step, since it counts the steps that a frozen group sits out.
  WS_INLINE AdamPlan plan(AdamDecision decision, int32_t index) const {
    const AdamGroup group = groups[index];
    if (group.frozen != 0 && !decision.skip) groups[index].frozenSteps += 1;
    decision.skip |= group.frozen != 0;
    decision.step -= group.frozenSteps;
    return planAdam(rule, {group.lr, group.beta1, group.beta2, group.eps, group.weightDecay}, decision);
  }

  // Without a culprit, the gradient is in another rank's share.
  WS_INLINE void raiseDiverged(double skips, const AdamEntry* culprit) const {
    faults.raise(FaultKind::Diverged, culprit ? culprit->position + 1 : 0, convert<int64_t>(skips),
                 culprit && groupCount > 1 ? culprit->group + 1 : 0);
  }
};

// The same for apex's single steps, whose caller keeps the count.
struct AdamRequest {
  AdamAction action;
  AdamRule rule;
  AdamSettings settings;  // its lr is unused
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
    return planAdam(rule, now, {count, 1 / gradScale.get<double>(), skip, true, false, false});
  }

  // For an entry in which a reversible step left an element alone.
  WS_INLINE void markOverflow(const AdamEntry& entry) const {
    if (flag) *flag.as<int32_t>() = 1;
    if (entry.copy) AdamCopies::store(entry.copy, entry.copyType, 0, float(INFINITY));
  }
};

}  // namespace warpstep
