#pragma once

#include "core/ops/indexing.h"

namespace warpstep::cuda {

// Row `position` of an IndexAdd's x, which goes to `row` of its output. A bad index has the row after the last.
struct alignas(8) Term {
  uint32_t row, position;
};

// A multiple of 16.
int64_t sortScratchBytes(int64_t count);

// Queues a sort of the op's terms by row, and then by position. Returns where in `scratch` they will be.
const Term* sortTerms(Stream& stream, const IndexAdd& op, char* scratch);

}  // namespace warpstep::cuda
