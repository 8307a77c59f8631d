#include "core/ops/focal.h"
#include "cuda/kernel/total.cuh"

namespace warpstep::cuda {
namespace {

struct Count {
  float* out;
  WS_DEVICE void storeTotal(double total) const { *out = float(total); }
};

__global__ void countPositives(CountPositives op, GridTotal total) {
  awaitEarlierKernels();
  int64_t positives = 0;
  for (int64_t i = int64_t(blockIdx.x) * kBlock + threadIdx.x; i < op.count; i += int64_t(gridDim.x) * kBlock)
    positives += op.isPositive(i);
  total.add(Count{op.out.as<float>()}, positives);
}

}  // namespace
}  // namespace warpstep::cuda

void warpstep::CountPositives::runOnCuda(cuda::Stream& stream) const {
  using namespace cuda;
  const GridTotal total(stream, cappedBlocks(stream, divideUp(count, 4 * kBlock), 8));
  launch(stream, countPositives, {total.blocks}, *this, total);
  total.finish(stream, Count{out.as<float>()});
}
