// The kernels that the focal losses choose between.
#pragma once

#include "core/ops/focal.h"

namespace warpstep::cuda {

// Each returns false, having launched nothing, if the problem does not suit it.
bool launchOnShortRows(Stream& stream, const SigmoidFocal& op);
bool launchOnShortRows(Stream& stream, const SoftmaxFocal& op);
bool launchOnPlanes(Stream& stream, const SoftmaxFocal& op);
bool launchOnSoftRows(Stream& stream, const SoftmaxFocal& op);

void launchOnPlanes(Stream& stream, const SigmoidFocal& op);
// For rows of neighbouring classes, with a loss or an upstream gradient for each element.
void launchUnreduced(Stream& stream, const SigmoidFocal& op);
// Takes any problem.
void launchSoftTargets(Stream& stream, const SoftmaxFocal& op);

}  // namespace warpstep::cuda
