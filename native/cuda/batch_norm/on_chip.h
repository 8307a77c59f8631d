#pragma once

#include "core/ops/batch_norm.h"

namespace warpstep::cuda {

// Each returns false, having queued nothing, if the tensor or the device does not suit it.
bool launchOnChip(Stream& stream, const BatchNormForwardAlone& op);
bool launchOnChip(Stream& stream, const BatchNormBackwardAlone& op);

}  // namespace warpstep::cuda
