// An optimizer's small tensors on the device. TypeScript looks each field's place up by its name.
#pragma once

#include <cstdint>

// A struct of fields of one type, which WS_EXPORT_ENUM exports as if they were an enum's members.
#define WS_NAMED_RECORD(Name, Type, ...) \
  struct Name {                          \
    Type __VA_ARGS__;                    \
  };                                     \
  constexpr const char* memberNames(Name) { return #__VA_ARGS__; }

namespace warpstep {

// The last four belong to math/loss_scale.h.
WS_NAMED_RECORD(AdamCounters, double, step, skippedSteps, skipsInARow, stepsSinceRescale, publishedE5M2, gradNorm,
                lastScale, scaleToRegain, regainAfter, regainOnTrial)

// A parameter group. Its own step count is the optimizer's less `frozenSteps`.
WS_NAMED_RECORD(AdamGroup, double, lr, beta1, beta2, eps, weightDecay, frozen, frozenSteps)

// skipped:         the last step changed nothing
// valuesWritten:   something has written a 16-bit value since the last step
// valuesUnwatched: such writes cannot be seen, so every step assumes one
// anyFrozen:       spares kernels a look at each chunk's group while it is 0
// firstNonFinite:  INT32_MAX less the first table entry with a gradient that is not finite, or 0 if there is none
WS_NAMED_RECORD(AdamFlags, int32_t, skipped, valuesWritten, valuesUnwatched, anyFrozen, firstNonFinite)

}  // namespace warpstep
