// Runs a body on every row of an array, with a group of threads for each row. A Body has:
//   Element, kInputs      the type and number of the arrays that it reads
//   kWrites               whether it writes an array of rows
//   kTakesInnerDim        whether rows may be along another dim than the last
//   kLargestGroup         the most threads for one row
//   padding()             what stands in for elements outside the row
//   operator()(row, task, out)   called by every thread, also those left without a row, which get an empty one
#pragma once

#include "cuda/kernel/divider.cuh"
#include "cuda/kernel/staging.cuh"
#include "cuda/rows/row.cuh"

namespace warpstep::cuda {

struct RowTask {
  int64_t index;
  // Where this piece starts in its whole row.
  int64_t firstColumn;
  // True in one thread for each task.
  bool leads;
};

// Rows along the middle dim of [outer, length, inner]. Input 0 has `outerStride`, and the other arrays are dense.
template <class T, int Inputs>
struct Rows {
  const T* inputs[Inputs];
  T* out;
  int64_t outer, length, inner, outerStride;
  // If not 0, and inner is 1, each row is cut into tasks of this many elements.
  int64_t pieceLength = 0;

  int64_t tasksPerSlab() const { return pieceLength ? divideUp(length, pieceLength) : inner; }
};

template <class Body>
using RowsOf = Rows<typename Body::Element, Body::kInputs>;

template <class Body, Packing Packs>
using RowOf = Row<typename Body::Element, Body::kInputs, Packs>;

// Strided rows have a thread each, and need more registers than 1024 threads can have.
template <class Body, Packing Packs>
constexpr int kThreadsOf = Packs == Packing::Strided ? kBlock : Body::kLargestGroup;
template <class Body, Packing Packs>
constexpr int kBlocksAtOnceOf = Packs != Packing::Strided             ? 1024 / Body::kLargestGroup
                                : sizeof(typename Body::Element) == 8 ? 2
                                                                      : 3;

// Each group reads its row straight from global memory.
template <class Body, Packing Packs>
__global__ void __launch_bounds__(kThreadsOf<Body, Packs>, kBlocksAtOnceOf<Body, Packs>)
    visitRows(Body body, RowsOf<Body> rows, RowGroup group, Divider<int64_t> tasksPerSlab) {
  awaitEarlierKernels();
  // As a constant, it takes the shuffles and most of the index arithmetic out of the code.
  if (Packs == Packing::Strided) group = RowGroup{1};
  const int64_t index = group.indexInGrid();
  int64_t slab = index, within = 0;
  if (tasksPerSlab.divisor > 1) {
    const auto divided = tasksPerSlab(index);
    slab = divided.quotient, within = divided.remainder;
  }
  const bool exists = slab < rows.outer;
  const int64_t firstColumn = within * rows.pieceLength, start = rows.pieceLength ? firstColumn : within;
  const int64_t length = rows.pieceLength ? min(rows.pieceLength, rows.length - firstColumn) : rows.length;
  const int64_t denseStart = slab * rows.length * rows.inner + start;
  const typename Body::Element* inputs[Body::kInputs];
#pragma unroll
  for (int i = 0; i < Body::kInputs; ++i)
    inputs[i] = rows.inputs[i] + (i ? denseStart : slab * rows.outerStride + start);
  const RowOf<Body, Packs> row(group, inputs, exists ? uint32_t(length) : 0, uint32_t(rows.inner), body.padding(),
                               rows.out + denseStart);
  if (Body::kWrites && Packs != Packing::Strided) row.prefetchRest();
  body(row, RowTask{index, firstColumn, exists && group.member() == 0}, rows.out + denseStart);
}

// For short rows, which packs do not divide well. A block moves a tile of consecutive rows into shared memory as one
// run of packs, its groups work on the rows there, and the results replace input 0 and leave as packs.
template <class Body>
__global__ void __launch_bounds__(kBlock, blocksAtOnce(sizeof(typename Body::Element) == 8 ? 4 : 6, kBlock))
    visitTiles(Body body, RowsOf<Body> rows, RowGroup group, int tileRows) {
  awaitEarlierKernels();
  using T = typename Body::Element;
  constexpr int V = kPackLength<T>;
  const int length = int(rows.length);
  const int64_t firstRow = int64_t(blockIdx.x) * tileRows;
  const int count = int(min(int64_t(tileRows), rows.outer - firstRow)), elements = count * length;
  T* const tile = reinterpret_cast<T*>(dynamicShared());
#pragma unroll
  for (int i = 0; i < Body::kInputs; ++i) {
    startStaging(reinterpret_cast<uint4*>(tile + i * tileRows * length), rows.inputs[i] + firstRow * length,
                 elements * int(sizeof(T)), threadIdx.x, kBlock);
  }
  finishStaging();
  __syncthreads();

#pragma unroll 1
  for (int first = 0; first < count; first += group.perBlock()) {
    const int own = first + group.indexInBlock();
    const T* inputs[Body::kInputs];
#pragma unroll
    for (int i = 0; i < Body::kInputs; ++i) inputs[i] = tile + (i * tileRows + own) * length;
    const RowOf<Body, Packing::Staged> row(group, inputs, own < count ? length : 0, 1, body.padding(), nullptr);
    body(row, RowTask{firstRow + own, 0, own < count && group.member() == 0}, tile + own * length);
  }

  if constexpr (Body::kWrites) {
    __syncthreads();
    for (int at = threadIdx.x * V; at < elements; at += kBlock * V)
      Pack<T>::load(tile + at).template store<false>(rows.out + firstRow * length + at, min(V, elements - at));
  }
}

template <class Body>
void launchTiles(Stream& stream, const Body& body, const RowsOf<Body>& rows) {
  constexpr int kTileBytes = 24 * 1024;
  const int rowBytes = int(rows.length * sizeof(*rows.out)) * Body::kInputs;
  // The fewest threads for a row that keep the tile small. Rows whose bytes have a large power of two in them would
  // start in the same banks, and get more.
  const int spread = int((rows.length & -rows.length) * sizeof(*rows.out) / 16);
  const RowGroup group{powerOfTwoAtLeast(std::max<int64_t>(spread, divideUp(kBlock * rowBytes, kTileBytes)), 1, kWarp)};
  // At least 8 rows, so that every tile starts on a pack.
  const int rowsAtOnce = kBlock / group.size;
  const int64_t roundsToFillCard = rows.outer / (int64_t(rowsAtOnce) * stream.properties().multiprocessors);
  const int tileRows =
      rowsAtOnce * int(std::max<int64_t>(1, std::min<int64_t>(kTileBytes / (rowsAtOnce * rowBytes), roundsToFillCard)));
  launch(stream, visitTiles<Body>, {divideUp(rows.outer, tileRows), kBlock, tileRows * rowBytes}, body, rows, group,
         tileRows);
}

template <class Body, Packing Packs>
void launchGroups(Stream& stream, const Body& body, const RowsOf<Body>& rows) {
  constexpr int V = kPackLength<typename Body::Element>;
  const Divider<int64_t> tasksPerSlab(rows.tasksPerSlab());
  const int64_t tasks = rows.outer * tasksPerSlab.divisor, length = rows.pieceLength ? rows.pieceLength : rows.length;
  // With an inner dim it is neighbouring rows that are consecutive in memory, so each gets one thread. Otherwise there
  // are at least two, whose packs fill a 32-byte sector.
  RowGroup group{1};
  if (Packs != Packing::Strided && length > V)
    group = groupToCache<RowOf<Body, Packs>>(length + (Packs == Packing::Whole ? 0 : V - 1), 2, Body::kLargestGroup);
  // A body that only reads passes once, and needs no cache. While there are rows enough to fill the card many times,
  // fewer threads for each spend less on setting up and on combining.
  const int64_t plenty = 8192 * int64_t(stream.properties().multiprocessors);
  for (int halvings = 0; !Body::kWrites && halvings < 2 && group.size > 4 && tasks * group.size >= 2 * plenty;
       ++halvings)
    group.size /= 2;
  launch(stream, visitRows<Body, Packs>, group.gridFor(tasks), body, rows, group, tasksPerSlab);
}

// `columnsAreAligned` is about any arrays that the body reads through Row::loadColumns.
template <class Body>
void forEachRow(Stream& stream, const Body& body, const RowsOf<Body>& rows, bool columnsAreAligned = true) {
  if constexpr (Body::kTakesInnerDim) {
    if (rows.inner > 1) return launchGroups<Body, Packing::Strided>(stream, body, rows);
  }
  constexpr int V = kPackLength<typename Body::Element>;
  const auto phaseOf = [](const void* array) { return reinterpret_cast<uintptr_t>(array) % kPackBytes; };
  const auto phase = phaseOf(rows.inputs[0]);
  const int64_t gap = rows.outer > 1 ? rows.outerStride - rows.length : 0;
  if constexpr (Body::kWrites) {
    if (phaseOf(rows.inputs[Body::kInputs - 1]) != phase || phaseOf(rows.out) != phase || gap % V != 0)
      return launchGroups<Body, Packing::Shifted>(stream, body, rows);
  }
  const bool isWhole = phase == 0 && rows.length % V == 0 && gap % V == 0 && columnsAreAligned;
  // In a ragged row of a few packs, most packs are edges.
  const bool isShort = rows.length > 0 && rows.length <= (isWhole ? 3 : 32) * V;
  if (isShort && gap == 0 && phase == 0)
    launchTiles(stream, body, rows);
  else if (isWhole)
    launchGroups<Body, Packing::Whole>(stream, body, rows);
  else
    launchGroups<Body, Packing::Ragged>(stream, body, rows);
}

}  // namespace warpstep::cuda
