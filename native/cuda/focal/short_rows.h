#pragma once

#include "core/ops/focal.h"

namespace warpstep::cuda {

// Each returns false if the rows do not suit it.
bool launchOnShortRows(Stream& stream, const SigmoidFocal& op);
bool launchOnShortRows(Stream& stream, const SoftmaxFocal& op);

}  // namespace warpstep::cuda
