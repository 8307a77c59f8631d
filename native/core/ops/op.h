// An op is a plain struct of operands with two methods, defined in native/cpu and native/cuda:
//
//   void runOnCpu() const;                    on the stream's worker thread, when its turn comes
//   void runOnCuda(cuda::Stream&) const;      on the caller's thread: it launches kernels and returns
#pragma once

#include "math/fault.h"
#include "math/operand.h"

namespace warpstep::cuda {
class Stream;
}
