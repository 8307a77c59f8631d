// Rows are moved in units: the widest of 1 to 16 bytes that they are aligned to. A thread writes a few runs of the
// output that lie a block apart. A run is 16 bytes where rows are at least that long, and is otherwise one unit, so it
// comes from at most two rows.
#include "core/ops/indexing.h"
#include "cuda/kernel/divider.cuh"
#include "cuda/kernel/pack.cuh"

namespace warpstep::cuda {
namespace {

constexpr int kRunsPerThread = 2;

template <class Unit, int RunLength>
__global__ void __launch_bounds__(kBlock) selectRows(IndexSelect op, Divider<int64_t> unitsPerRow) {
  awaitEarlierKernels();
  const int64_t rowLength = unitsPerRow.divisor, size = op.count * rowLength;
  const auto startOf = [](int run) {
    return ((int64_t(blockIdx.x) * kRunsPerThread + run) * kBlock + threadIdx.x) * RunLength;
  };
  // Null for a bad index, which the thread that has its row's first unit reports.
  const auto rowAt = [&](int64_t position, bool reports) -> const Unit* {
    const int64_t row = Integers::load<int64_t>(op.indices.data, op.indices.dtype, position);
    if (row >= 0 && row < op.rows) return op.rowBytes > 0 ? op.x.as<Unit>() + row * rowLength : nullptr;
    if (reports) op.faults.raise(FaultKind::Index, position, row, op.rows);
    return nullptr;
  };

  Unit units[kRunsPerThread][RunLength] = {};
#pragma unroll
  for (int run = 0; run < kRunsPerThread; ++run) {
    if (startOf(run) >= size) break;
    const auto [position, column] = unitsPerRow(startOf(run));
    const int inFirst = int(min(rowLength - column, int64_t(RunLength)));
    const Unit* first = rowAt(position, column == 0);
    const Unit* second = inFirst < RunLength && position + 1 < op.count ? rowAt(position + 1, true) : nullptr;
#pragma unroll
    for (int i = 0; i < RunLength; ++i) {
      if (i < inFirst ? first : second) units[run][i] = i < inFirst ? first[column + i] : second[i - inFirst];
    }
  }
  // A row of no bytes has a thread only to check its index.
  if (op.rowBytes == 0) return;
#pragma unroll
  for (int run = 0; run < kRunsPerThread; ++run) {
    Unit* to = op.out.as<Unit>() + startOf(run);
    if constexpr (RunLength > 1) {
      if (startOf(run) + RunLength <= size) {
        Pack<Unit>::of(units[run]).store(to);
        continue;
      }
    }
#pragma unroll
    for (int i = 0; i < RunLength; ++i) {
      if (startOf(run) + i < size) to[i] = units[run][i];
    }
  }
}

template <int Bytes>
void launchSelect(Stream& stream, const IndexSelect& op) {
  if constexpr (Bytes > 1) {
    if (op.rowBytes % Bytes != 0 || !isAligned(op.x.data, Bytes) || !isAligned(op.out.data, Bytes))
      return launchSelect<Bytes / 2>(stream, op);
  }
  using Unit = std::conditional_t<Bytes == 8, int64_t, RawBits<Bytes>>;
  const int64_t units = std::max<int64_t>(op.rowBytes / Bytes, 1);
  const bool joins = op.rowBytes >= kPackBytes && isAligned(op.out.data);
  const int64_t runs = divideUp(op.count * units, joins ? kPackBytes / Bytes : 1);
  launch(stream, joins ? selectRows<Unit, kPackBytes / Bytes> : selectRows<Unit, 1>,
         {divideUp(runs, kBlock * kRunsPerThread)}, op, Divider<int64_t>(units));
}

}  // namespace
}  // namespace warpstep::cuda

void warpstep::IndexSelect::runOnCuda(cuda::Stream& stream) const {
  cuda::launchSelect<cuda::kPackBytes>(stream, *this);
}
