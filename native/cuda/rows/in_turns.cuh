// Runs a body of rows.cuh on dense rows, with a grid that fills the card once and takes the rows in turns. A thread
// meets the same columns in each of its rows, and keeps values for them (kept_columns.cuh). Here a Body also has:
//   kKept                 how many values it keeps for each column
//   start(row, kept)      called before a group's first row
//   finish(kept)          called by every thread after the last row
// and its operator() also takes `kept`, and whether the row is the group's first.
#pragma once

#include "cuda/rows/kept_columns.cuh"
#include "cuda/rows/tiles.cuh"

namespace warpstep::cuda {

constexpr int kTurnTileThreads = 128, kTurnTileBytes = 21 * 1024;

// How many packs of each input a thread takes while its group can still grow, and how many its registers hold.
template <class Body>
constexpr int kUsualPacksInTurn = Body::kInputs == 1 ? 6 : 4;
template <class Body>
constexpr int kMostPacksInTurn = sizeof(typename Body::Element) == 4 ? 8 : kUsualPacksInTurn<Body>;

// Rows that are a multiple of a pack's length apart are cut into packs alike. `Fits` says that the arrays are in phase
// and that a block's registers hold a row, which leaves no code for anything else.
template <class Body, bool Fits, class T = typename Body::Element>
__global__ void __launch_bounds__(Body::kLargestGroup, 1)
    visitRowsInTurns(Body body, RowsOf<Body> rows, const __grid_constant__ Turns turns) {
  awaitEarlierKernels();
  const RowGroup group = turns.group;
  constexpr int kCached = Fits ? kMostPacksInTurn<Body> : 2;
  KeptInSharedMemory<T, Body::kKept, kCached> kept(turns, rows.out, uint32_t(rows.length));
  const int64_t own = group.indexInGrid();
#pragma unroll 1
  for (int64_t first = 0; first < rows.outer; first += turns.groups) {
    const int64_t index = first + own, start = index * rows.length;
    const bool exists = own < turns.groups && index < rows.outer;
    const T* inputs[Body::kInputs];
#pragma unroll
    for (int i = 0; i < Body::kInputs; ++i) inputs[i] = rows.inputs[i] + start;
    const PackedRow<T, Body::kInputs, Fits ? Packing::InPhase : Packing::Shifted, kCached, Fits> row(
        group, inputs, exists ? uint32_t(rows.length) : 0, rows.out + start);
    // The kept values leave room for few threads, too few to hide the latency of device memory.
    if (group.size >= kWarp && index + turns.groups < rows.outer) {
      row.prefetchAhead(turns.groups * rows.length);
      if constexpr (kPrefetches<Body>) body.prefetch(index + turns.groups);
    }
    row.prefetchRest();
    if (first == 0) body.start(row, kept);
    body(row, RowTask{index, 0, exists}, rows.out + start, kept, first == 0);
  }
  body.finish(kept);
}

// A thread's registers hold this many chunks of 4 elements for each input.
template <class Body>
constexpr int kChunksInTurn = Body::kInputs == 1 ? 6 : 4;

template <class Body>
using KeptElementsOf = KeptInRegisters<Wide<typename Body::Element>, Body::kKept, kChunksInTurn<Body>, 4>;

// For short rows. A block takes tiles that lie a grid apart, and loads the next while it works on one.
template <class Body, class T = typename Body::Element>
__global__ void __launch_bounds__(kTurnTileThreads, Body::kInputs == 1 ? 5 : 4)
    visitTilesInTurns(Body body, RowsOf<Body> rows, RowGroup group, int tileRows) {
  awaitEarlierKernels();
  using OwnRow = StagedRowOf<Body, kChunksInTurn<Body>>;
  // After a shuffle, the compiler keeps the address. It would otherwise work it out again for many accesses.
  const uint32_t base = __shfl_sync(kAllLanes, uint32_t(__cvta_generic_to_shared(dynamicShared())), 0);
  const auto tileAt = [&](int64_t firstRow, int buffer) {
    T* const memory =
        static_cast<T*>(__cvta_shared_to_generic(base)) + buffer * Body::kInputs * tileRows * int(rows.length);
    return RowTile<Body>::ofRun(memory, rows, firstRow, tileRows);
  };
  const auto startLoading = [&](int64_t firstRow, int buffer) {
    if (firstRow < rows.outer) tileAt(firstRow, buffer).startLoadingRun(body, rows, kTurnTileThreads);
    __pipeline_commit();
  };
  const int64_t stride = int64_t(gridDim.x) * tileRows;
  int64_t firstRow = int64_t(blockIdx.x) * tileRows;
  startLoading(firstRow, 0);
  KeptElementsOf<Body> kept(group, int(rows.length));
  body.start(OwnRow(group, uint32_t(rows.length)), kept);
#pragma unroll 1
  for (int buffer = 0; firstRow < rows.outer; firstRow += stride, buffer ^= 1) {
    // After the barrier, this tile is there, and the one before it has left the other buffer.
    __pipeline_wait_prior(0);
    __syncthreads();
    startLoading(firstRow + stride, buffer ^ 1);
    const auto tile = tileAt(firstRow, buffer);
    if (tile.count < tileRows) {
      tile.clearRest(kTurnTileThreads);
      __syncthreads();
    }
    const bool isFirst = false;
    tile.template visit<OwnRow>(body, group, kTurnTileThreads, kept, isFirst);
    __syncthreads();
    tile.storeRun(rows, kTurnTileThreads);
  }
  body.finish(kept);
}

// Lets the kernel have the grid's shared memory, and says how many of its blocks the card can hold at once.
inline int64_t residentBlocks(const Stream& stream, KernelAddress kernel, Grid grid) {
  allowSharedBytes(stream, kernel, grid.sharedBytes, RowGroup::kSharedBytes);
  int each = 1;
  const auto ask = [&](const void* name) {
    return cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, name, grid.threads, grid.sharedBytes);
  };
  if (grid.blocks > stream.properties().multiprocessors) check(kernel.passTo(ask));
  return int64_t(stream.properties().multiprocessors) * each;
}

// Says whether the rows suited it. bodyFor(blocks) gives the body, once the size of the grid is known.
template <class Body, class BodyFor>
bool tryTilesInTurns(Stream& stream, const RowsOf<Body>& rows, BodyFor bodyFor) {
  // A 64-bit row has two strays at most.
  if constexpr (sizeof(*rows.out) < 8) {
    if (!suitTiles(rows, sizeof(*rows.out) == 2 ? (Body::kInputs == 1 ? 24 : 16) : 64)) return false;
    const RowGroup group(powerOfTwoAtLeast(divideUp(rows.length, 4 * kChunksInTurn<Body>), 1, kWarp));
    // At least 8 rows, so that every tile starts on a pack.
    const int rowsAtOnce = std::max(8, kTurnTileThreads / group.size);
    const int roundBytes = rowsAtOnce * int(rows.length * sizeof(*rows.out)) * Body::kInputs;
    const int64_t roundsToFillCard = rows.outer / (4 * int64_t(rowsAtOnce) * stream.properties().multiprocessors);
    const int rounds = int(std::max<int64_t>(1, std::min<int64_t>(kTurnTileBytes / roundBytes, roundsToFillCard)));
    const int sharedBytes = std::max(2 * rounds * roundBytes, kTurnTileThreads * KeptElementsOf<Body>::kBytesToAddUp);
    const int64_t tiles = divideUp(rows.outer, rounds * rowsAtOnce);
    const int64_t turns =
        divideUp(tiles, residentBlocks(stream, visitTilesInTurns<Body>, {tiles, kTurnTileThreads, sharedBytes}));
    const int64_t blocks = divideUp(tiles, turns);
    launch(stream, visitTilesInTurns<Body>, {blocks, kTurnTileThreads, sharedBytes, turns == 1}, bodyFor(blocks), rows,
           group, rounds * rowsAtOnce);
    return true;
  } else {
    return false;
  }
}

template <class Body, class BodyFor>
void launchInTurns(Stream& stream, const RowsOf<Body>& rows, BodyFor bodyFor) {
  using Kept = KeptInSharedMemory<typename Body::Element, Body::kKept, 0>;
  constexpr int V = RowsOf<Body>::V;
  const int room = mostDynamicSharedBytes(stream, RowGroup::kSharedBytes);
  const int64_t packs = rows.packsPerTask();
  int64_t wanted = std::max<int64_t>(divideUp(packs, kUsualPacksInTurn<Body>), rows.template leastThreads<true>());
  // Each access of a warp should touch few cache lines.
  wanted = std::max<int64_t>(wanted, std::min<int64_t>(2 * packs / 5, 8));
  const auto group = RowGroup::ofAtLeast(
      wanted, std::min(Body::kLargestGroup, room / Kept::bytesPerWarp(kMostPacksInTurn<Body>) * kWarp));
  const int threads = group.gridFor(1).threads, warps = threads / kWarp;
  const int64_t packsEach = divideUp(packs, group.size);
  int slots = 0;
  while (slots < packsEach && warps * Kept::bytesPerWarp(slots + 1) <= room) ++slots;
  const int sharedBytes = warps * Kept::bytesPerWarp(slots);
  const auto kernel = rows.areInPhase() && packsEach <= kMostPacksInTurn<Body> ? visitRowsInTurns<Body, true>
                                                                               : visitRowsInTurns<Body, false>;
  // Every group gets a row, and about as many as the others.
  const int64_t resident =
      residentBlocks(stream, kernel, {group.gridFor(rows.outer).blocks, threads, sharedBytes}) * (threads / group.size);
  const int64_t rounds = divideUp(rows.outer, std::max<int64_t>(resident / V, 1) * V);
  const int64_t groups = std::min(rows.outer, roundUp(divideUp(rows.outer, rounds), V));
  const int64_t blocks = group.gridFor(groups).blocks;
  launch(stream, kernel, {blocks, threads, sharedBytes, rounds == 1}, bodyFor(blocks), rows,
         Turns{group, Divider<int32_t>(group.size), groups, slots});
}

}  // namespace warpstep::cuda
