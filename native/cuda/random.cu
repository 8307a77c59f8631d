#include "core/ops/random.h"
#include "cuda/kernel/launch.cuh"
#include "math/random.h"

namespace warpstep::cuda {
namespace {

__global__ void fillNormal(RandomNormal op) {
  awaitEarlierKernels();
  const int64_t index = int64_t(blockIdx.x) * kBlock + threadIdx.x;
  if (index < op.count) Floats::store(op.out.data, op.out.dtype, index, op.deviation * normalAt(op.seed, index));
}

}  // namespace
}  // namespace warpstep::cuda

void warpstep::RandomNormal::runOnCuda(cuda::Stream& stream) const {
  cuda::launch(stream, cuda::fillNormal, {divideUp(count, cuda::kBlock)}, *this);
}
