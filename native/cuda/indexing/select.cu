// A thread moves one unit of the output: the widest of 1 to 16 bytes that rows are aligned to.
#include "core/ops/indexing.h"
#include "cuda/kernel/divider.cuh"
#include "cuda/kernel/pack.cuh"

namespace warpstep::cuda {
namespace {

// A row of no bytes still gets a thread, to check its index.
template <class Unit>
__global__ void selectRows(IndexSelect op, Divider<int64_t> unitsPerRow) {
  awaitEarlierKernels();
  const auto [position, unit] = unitsPerRow(int64_t(blockIdx.x) * kBlock + threadIdx.x);
  if (position >= op.count) return;
  const int64_t row = Integers::load<int64_t>(op.indices.data, op.indices.dtype, position);
  const bool valid = row >= 0 && row < op.rows;
  if (!valid && unit == 0) op.faults.raise(FaultKind::Index, position, row, op.rows);
  if (op.rowBytes == 0) return;
  op.out.as<Unit>()[position * unitsPerRow.divisor + unit] =
      valid ? op.x.as<Unit>()[row * unitsPerRow.divisor + unit] : Unit{};
}

template <int Bytes>
void launchSelect(Stream& stream, const IndexSelect& op) {
  if constexpr (Bytes > 1) {
    if (op.rowBytes % Bytes != 0 || !isAligned(op.x.data, Bytes) || !isAligned(op.out.data, Bytes))
      return launchSelect<Bytes / 2>(stream, op);
  }
  const int64_t units = std::max<int64_t>(op.rowBytes / Bytes, 1);
  launch(stream, selectRows<RawBits<Bytes>>, {divideUp(op.count * units, kBlock)}, op, Divider<int64_t>(units));
}

}  // namespace
}  // namespace warpstep::cuda

void warpstep::IndexSelect::runOnCuda(cuda::Stream& stream) const {
  cuda::launchSelect<cuda::kPackBytes>(stream, *this);
}
