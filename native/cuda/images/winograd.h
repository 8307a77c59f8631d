#pragma once

#include "core/ops/convolution.h"

namespace warpstep::cuda {

// Whether the op is a float32 3 × 3 forward pass or input gradient that is large enough to gain by Winograd's method.
bool suitsWinograd(const Stream& stream, const Convolution& op);
void convolveByWinograd(Stream& stream, const Convolution& op);

}  // namespace warpstep::cuda
