#pragma once

#include "core/ops/op.h"

namespace warpstep {

struct RandomNormal {
  int64_t count;
  Dense out;
  uint64_t seed;
  double deviation;

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

}  // namespace warpstep
