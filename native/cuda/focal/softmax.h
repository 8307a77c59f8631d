#pragma once

#include "core/ops/focal.h"

namespace warpstep::cuda {

// Returns false if the rows are too long for it.
bool softmaxFocalByWarps(Stream& stream, const SoftmaxFocal& op);

}  // namespace warpstep::cuda
