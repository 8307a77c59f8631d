// Rows that are too long for a block's registers. A block moves its row into shared memory, all of it in flight at
// once, and makes its passes there. A row that is longer still is cut into pieces for the blocks of a cluster, and then
// the body combines its blocks' results.
#pragma once

#include "cuda/kernel/staging.cuh"
#include "cuda/rows/rows.cuh"

namespace warpstep::cuda {

template <class Body, Packing Packs>
__global__ void __launch_bounds__(Body::kLargestGroup, 1024 / Body::kLargestGroup)
    visitLongRows(Body body, RowsOf<Body> rows, RowGroup group, int blocks) {
  awaitEarlierKernels();
  using T = typename Body::Element;
  const int64_t index = blockIdx.x >> (__ffs(blocks) - 1), first = (blockIdx.x & (blocks - 1)) * rows.pieceLength;
  const int length = int(min(rows.pieceLength, rows.length - first));
  const T* inputs[Body::kInputs];
#pragma unroll
  for (int i = 0; i < Body::kInputs; ++i) {
    inputs[i] = reinterpret_cast<const T*>(startStaging(dynamicShared() + i * stagedPacks(rows.pieceLength * sizeof(T)),
                                                        rows.inputs[i] + index * rows.outerStrides[i] + first,
                                                        length * int(sizeof(T)), threadIdx.x, blockDim.x));
  }
  finishStaging();
  __syncthreads();
  T* const out = rows.out + index * rows.length + first;
  const PackedRow<T, Body::kInputs, Packs, 0> row(group, inputs, length, out);
  body(row, RowTask{index, first, true, blocks}, out);
}

// Some cards take clusters beyond the portable size, if a kernel asks for them.
inline int largestCluster(KernelAddress kernel, Grid grid) {
  int blocks = 0;
  const cudaLaunchConfig_t config{dim3(unsigned(grid.blocks)), dim3(grid.threads), size_t(grid.sharedBytes)};
  const auto ask = [&](const void* name) { return cudaOccupancyMaxPotentialClusterSize(&blocks, name, &config); };
  const bool isKnown = succeeded(kernel.setAttribute(cudaFuncAttributeNonPortableClusterSizeAllowed, 1)) &&
                       succeeded(kernel.passTo(ask));
  return isKnown ? blocks : 0;
}

// In bytes.
constexpr int kShortestLongRow = 16 * 1024;

// Says whether the rows suited it.
template <class Body>
bool tryLongRows(Stream& stream, const Body& body, RowsOf<Body> rows) {
  const int64_t rowBytes = rows.length * sizeof(*rows.out) * Body::kInputs;
  if (rowBytes <= kShortestLongRow * Body::kInputs) return false;
  // Two blocks to a multiprocessor keep its memory busy while either adds up. Larger clusters are slower to schedule.
  const int room = mostDynamicSharedBytes(stream, RowGroup::kSharedBytes);
  const int64_t wanted = divideUp(rowBytes, room / 2 - 2 * RowGroup::kSharedBytes);
  const auto kernel = rows.areInPhase() ? visitLongRows<Body, Packing::InPhase> : visitLongRows<Body, Packing::Shifted>;
  const int portable = mostClusterBlocks(stream);
  for (int blocks = powerOfTwoAtLeast(wanted, 1, portable > 1 ? 2 * portable : 1);; blocks = portable) {
    rows.pieceLength = roundUp(divideUp(rows.length, blocks), kPacksPerLine * rows.V);
    const int64_t bytes = (rows.pieceLength * sizeof(*rows.out) + kPackBytes) * Body::kInputs;
    if (bytes > room) return false;
    allowSharedBytes(stream, kernel, int(bytes), RowGroup::kSharedBytes);
    // As many threads as leave registers for all the blocks that shared memory has room for.
    const int atOnce = int((room + 2 * RowGroup::kSharedBytes) / (bytes + 2 * RowGroup::kSharedBytes));
    const int warps = 1024 / Body::kLargestGroup * Body::kLargestGroup / kWarp / atOnce;
    const Grid grid{rows.outer * blocks, std::clamp(warps * kWarp, 4 * kWarp, Body::kLargestGroup), int(bytes)};
    if (blocks > portable && largestCluster(kernel, grid) < blocks) continue;
    launchClusters(stream, kernel, grid, blocks, body, rows, RowGroup(grid.threads), blocks);
    return true;
  }
}

}  // namespace warpstep::cuda
