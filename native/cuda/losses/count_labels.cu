// Threads stride over the labels, with kLoadsAtOnce of them in flight.
#include "core/ops/focal.h"
#include "cuda/kernel/total.cuh"

namespace warpstep::cuda {
namespace {

constexpr int kLoadsAtOnce = 4;

__global__ void countLabels(CountLabels op, GridTotal total) {
  awaitEarlierKernels();
  const int64_t step = int64_t(gridDim.x) * kBlock;
  // Without weights, counting needs no float64 arithmetic.
  int64_t count = 0;
  double sum = 0;
  for (int64_t first = int64_t(blockIdx.x) * kBlock + threadIdx.x; first < op.rows; first += kLoadsAtOnce * step) {
    int64_t rows[kLoadsAtOnce], labels[kLoadsAtOnce];
#pragma unroll
    for (int i = 0; i < kLoadsAtOnce; ++i) rows[i] = std::min(first + i * step, op.rows - 1);
    gather(Integers{}, op.labels.values, rows, labels);
#pragma unroll
    for (int i = 0; i < kLoadsAtOnce; ++i) {
      const bool counts = first + i * step < op.rows && op.labels.counts(labels[i]);
      if (!op.weights.values)
        count += counts;
      else if (counts)
        sum += op.weights.of<double>(labels[i]);
    }
  }
  total.add(op, sum + double(count));
}

}  // namespace
}  // namespace warpstep::cuda

void warpstep::CountLabels::runOnCuda(cuda::Stream& stream) const {
  using namespace cuda;
  const GridTotal total(stream, cappedBlocks(stream, divideUp(rows, kLoadsAtOnce * kBlock), 8));
  launch(stream, countLabels, {total.blocks}, *this, total);
  total.finish(stream, *this);
}
