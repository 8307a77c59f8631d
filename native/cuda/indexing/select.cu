// Picked rows are a source for the kernels of copy/runs.cuh, except where a table that outgrows L2 is read many times.
#include "cuda/copy/runs.cuh"
#include "cuda/indexing/indices.cuh"
#include "cuda/kernel/reduce.cuh"

namespace warpstep::cuda {
namespace {

// Where a row starts in the table, in bytes. A bad index is reported, and gives -1.
WS_DEVICE int64_t offsetOfRow(const IndexSelect& op, int64_t position, int64_t row) {
  if (uint64_t(row) < uint64_t(op.rows)) return row * op.rowBytes;
  op.faults.raise(FaultKind::Index, position, row, op.rows);
  return -1;
}

WS_DEVICE int64_t offsetOfPick(const IndexSelect& op, int64_t position) {
  return offsetOfRow(op, position, Integers::load<int64_t>(op.indices.data, op.indices.dtype, position));
}

struct LocatePicks {
  static constexpr bool kIsReadAgain = true;
  IndexSelect op;

  template <class List>
  WS_DEVICE void operator()(int64_t first, int count, List list) const {
    if (threadIdx.x >= count) return;
    constexpr int kRounds = kPiecesPerThread + 1;
    int64_t rows[kRounds];
    loadIndices(rows, op.indices, first + threadIdx.x, kBlock, first + count);
#pragma unroll 1
    for (int pick = threadIdx.x; pick < count; pick += kBlock) {
      list(pick, offsetOfRow(op, first + pick, rows[0]));
#pragma unroll
      for (int i = 1; i < kRounds; ++i) rows[i - 1] = rows[i];
    }
  }
};

// For rows of no bytes.
__global__ void __launch_bounds__(kBlock) checkIndices(IndexSelect op) {
  awaitEarlierKernels();
  const int64_t position = int64_t(blockIdx.x) * kBlock + threadIdx.x;
  if (position < op.count) offsetOfPick(op, position);
}

constexpr int kLanes = 16, kRows = 4, kSlabBytes = kLanes * kPackBytes;

// The table is cut into slabs of columns that fit L2, and the grid goes through all the indices for each in turn, so a
// row that is picked again is not read from memory again. A team of lanes moves one slab's packs of several rows.
__global__ void __launch_bounds__(kBlock) selectBySlabs(IndexSelect op, Divider<int32_t> blocksPerSlab) {
  awaitEarlierKernels();
  const auto [slab, block] = blocksPerSlab(blockIdx.x);
  const int lane = threadIdx.x % kLanes;
  const int64_t first = (int64_t(block) * (kBlock / kLanes) + threadIdx.x / kLanes) * kRows;
  const int64_t column = (int64_t(slab) * kLanes + lane) * kPackBytes;
  const int64_t own = lane < kRows && first + lane < op.count ? offsetOfPick(op, first + lane) : -1;
  uint4 packs[kRows] = {};
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const int64_t offset = __shfl_sync(kAllLanes, own, i, kLanes);
    if (offset >= 0) packs[i] = *reinterpret_cast<const uint4*>(op.x.as<char>() + offset + column);
  }
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    auto* to = reinterpret_cast<uint4*>(op.out.as<char>() + (first + i) * op.rowBytes + column);
    if (first + i < op.count) __stcs(to, packs[i]);
  }
}

bool suitsSlabs(const IndexSelect& op) {
  constexpr int64_t kCachedBytes = 24 << 20;
  const bool repeats = 2 * op.count >= op.rows;
  return repeats && std::min(op.count, op.rows) * op.rowBytes > kCachedBytes && op.rowBytes % kSlabBytes == 0 &&
         isAligned(op.x.data, kSlabBytes) && isAligned(op.out.data, kSlabBytes);
}

}  // namespace
}  // namespace warpstep::cuda

void warpstep::IndexSelect::runOnCuda(cuda::Stream& stream) const {
  using namespace cuda;
  if (rowBytes == 0) return launch(stream, checkIndices, {divideUp(count, kBlock)}, *this);
  if (suitsSlabs(*this)) {
    const int64_t blocks = divideUp(count, kBlock / kLanes * kRows);
    return launch(stream, selectBySlabs, {blocks * (rowBytes / kSlabBytes)}, *this, Divider<int32_t>(blocks));
  }
  const uint64_t grain = reinterpret_cast<uintptr_t>(x.data) | rowBytes;
  gatherRuns(stream, out.data, count * rowBytes, EqualRuns(x.data, rowBytes, LocatePicks{*this}), rowBytes, grain);
}
