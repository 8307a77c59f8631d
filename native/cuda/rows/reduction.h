#pragma once

#include "core/ops/reduction.h"

namespace warpstep::cuda {

// In one launch that leaves the stream's scratch memory alone, so x may lie there.
void reduceWithoutScratch(Stream& stream, const Reduce& op);

}  // namespace warpstep::cuda
