// Pads a product's operands with zeros, all in one launch. The matrices' packs are numbered in one sequence, and a
// thread writes one.
#include "core/ops/matmul.h"
#include "cuda/matmul/masking.cuh"

namespace warpstep::cuda {
namespace {

constexpr int kLength = kPackLength<uint16_t>;

WS_INLINE int64_t packsOf(const PadMatrices::Item& item) { return item.paddedRows * (item.paddedColumns / kLength); }

__global__ void __launch_bounds__(kBlock) padMatrices(const __grid_constant__ PadMatrices op) {
  awaitEarlierKernels();
  int64_t pack = int64_t(blockIdx.x) * kBlock + threadIdx.x;
  int index = 0;
  for (; index < op.count && pack >= packsOf(op.items[index]); ++index) pack -= packsOf(op.items[index]);
  if (index == op.count) return;
  const auto& item = op.items[index];
  const int64_t row = pack / (item.paddedColumns / kLength), column = pack * kLength - row * item.paddedColumns;
  const int left = row < item.rows ? int(item.columns - column) : 0;
  const auto loaded = Pack<uint16_t>::load<false>(item.from + row * item.leading + column, min(left, kLength));
  firstOf(loaded, left).store(item.to + pack * kLength);
}

}  // namespace
}  // namespace warpstep::cuda

void warpstep::PadMatrices::runOnCuda(cuda::Stream& stream) const {
  int64_t packs = 0;
  for (int i = 0; i < count; ++i) packs += cuda::packsOf(items[i]);
  cuda::launch(stream, cuda::padMatrices, {divideUp(packs, cuda::kBlock)}, *this);
}
