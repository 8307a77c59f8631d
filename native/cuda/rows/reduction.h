#pragma once

#include "core/ops/reduction.h"

namespace warpstep::cuda {

// Adds up the rows of a dense matrix, in one launch that leaves the stream's scratch memory alone, so x may lie there.
void sumRowsWithoutScratch(Stream& stream, Dense x, int64_t rows, int64_t columns, Dense out);

}  // namespace warpstep::cuda
