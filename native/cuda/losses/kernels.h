// The kernels that the focal losses choose between.
#pragma once

#include "core/ops/focal.h"

namespace warpstep::cuda {

// Each returns false, having launched nothing, if the problem does not suit it.
bool launchOnShortRows(Stream& stream, const SoftmaxFocal& op);
bool launchOnPlanes(Stream& stream, const SoftmaxFocal& op);
bool launchOnSoftTiles(Stream& stream, const SoftmaxFocal& op);
bool launchOnSoftRows(Stream& stream, const SoftmaxFocal& op);

// Takes any problem.
void launchSoftTargets(Stream& stream, const SoftmaxFocal& op);

}  // namespace warpstep::cuda
