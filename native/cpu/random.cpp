#include "core/ops/random.h"

#include "core/parallel.h"
#include "math/random.h"

namespace warpstep {

void RandomNormal::runOnCpu() const {
  parallelFor(count, kElementGrain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) Floats::store(out.data, out.dtype, i, deviation * normalAt(seed, i));
  });
}

}  // namespace warpstep
