#pragma once

#include "core/ops/focal.h"

namespace warpstep::cuda::sigmoid {

// Returns false, having launched nothing, if the problem does not suit its kernel.
bool launchLossOnPlanes(Stream& stream, const SigmoidFocal& op);

}  // namespace warpstep::cuda::sigmoid
