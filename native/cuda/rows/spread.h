#pragma once

#include "core/layout.h"
#include "core/ops/copy.h"
#include "core/ops/reduction.h"

namespace warpstep::cuda {

// For a copy that repeats a dense source along rows or down columns of a dense destination, as the gradient of a sum
// does. Returns false if it has no kernel for the copy. View 0 of the layout is the destination.
bool copyBySpreading(Stream& stream, const Copy& copy, const Layout<2>& layout);

// For an op that has `countsTies`.
void countTiesAndShare(Stream& stream, const ExtremeBackward& op);

}  // namespace warpstep::cuda
