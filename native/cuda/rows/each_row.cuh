// Runs a body on every row of an array, with a group of threads for each row. A Body has:
//   Element, kInputs      the type and number of the arrays that it reads
//   kWrites               whether it writes an array of rows
//   kTakesRaggedRows      whether padding alone makes it right on a row that starts or ends inside a pack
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

template <class Body, int V>
constexpr Packing kPackingOf = V > 1 && Body::kTakesRaggedRows ? Packing::Ragged : Packing::Whole;

template <class Body, int V, Packing Packs = kPackingOf<Body, V>>
using RowOf = Row<typename Body::Element, V, Body::kInputs, Packs>;

// Rows of single elements need more registers than a block of 1024 threads can have.
template <class Body, int V>
constexpr int kLargestGroupOf = V > 1 ? Body::kLargestGroup : kBlock;
template <class Body, int V>
constexpr int kBlocksAtOnceOf = V > 1                                 ? 1024 / Body::kLargestGroup
                                : sizeof(typename Body::Element) == 8 ? 2
                                                                      : 3;

// Each group reads its row straight from global memory.
template <class Body, int V, Packing Packs = kPackingOf<Body, V>>
__global__ void __launch_bounds__(kLargestGroupOf<Body, V>, kBlocksAtOnceOf<Body, V>)
    visitRows(Body body, RowsOf<Body> rows, RowGroup group, Divider<int64_t> tasksPerSlab) {
  awaitEarlierKernels();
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
  const RowOf<Body, V, Packs> row(group, inputs, exists ? uint32_t(length) : 0, uint32_t(rows.inner), body.padding(),
                                  rows.out + denseStart);
  body(row, RowTask{index, firstColumn, exists && group.member() == 0}, rows.out + denseStart);
}

// For short rows, which packs do not divide well. A block moves a tile of consecutive rows into shared memory as one
// run of packs, its groups work on the rows there, and the results replace input 0 and leave as packs.
template <class Body>
__global__ void __launch_bounds__(kBlock, kBlocksAtOnceOf<Body, 1>)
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
    const RowOf<Body, 1> row(group, inputs, own < count ? length : 0, 1, body.padding());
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
  constexpr int kTileBytes = 16 * 1024;
  // Rows whose length has a large power of two in it would start in the same banks, unless they have more threads.
  const int spread = std::max<int>(1, (rows.length & -rows.length) / 4);
  const RowGroup group = groupToCache<RowOf<Body, 1>>(rows.length, std::min(spread, kWarp), kWarp);
  // At least 8 rows, so that every tile starts on a pack.
  const int rowsAtOnce = kBlock / group.size, rowBytes = int(rows.length * sizeof(*rows.out)) * Body::kInputs;
  const int64_t roundsToFillCard = rows.outer / (int64_t(rowsAtOnce) * stream.properties().multiprocessors);
  const int tileRows =
      rowsAtOnce * int(std::max<int64_t>(1, std::min<int64_t>(kTileBytes / (rowsAtOnce * rowBytes), roundsToFillCard)));
  launch(stream, visitTiles<Body>, {divideUp(rows.outer, tileRows), kBlock, tileRows * rowBytes}, body, rows, group,
         tileRows);
}

// `mayUsePacks` is false if the body reads columns of its own that are not aligned.
template <class Body>
void forEachRow(Stream& stream, const Body& body, const RowsOf<Body>& rows, bool mayUsePacks = true) {
  constexpr int V = kPackLength<typename Body::Element>, kShortRow = 256;
  const auto phaseOf = [](const void* array) { return reinterpret_cast<uintptr_t>(array) % kPackBytes; };
  const auto phase = phaseOf(rows.inputs[0]);
  const int64_t gap = rows.outer > 1 ? rows.outerStride - rows.length : 0;
  const bool inPhase = phaseOf(rows.inputs[Body::kInputs - 1]) == phase &&
                       (!Body::kWrites || (phaseOf(rows.out) == phase && gap % V == 0));
  const bool whole = inPhase && phase == 0 && rows.length % V == 0 && gap % V == 0;
  constexpr bool kCanShift = Body::kTakesRaggedRows && Body::kWrites;
  const bool packs = rows.inner == 1 && mayUsePacks && (whole || (inPhase ? Body::kTakesRaggedRows : kCanShift));
  const bool isShort = rows.length > 0 && rows.length <= (packs && whole ? 3 * V : kShortRow);
  if (rows.inner == 1 && isShort && gap == 0 && phase == 0 && inPhase) return launchTiles(stream, body, rows);

  const Divider<int64_t> tasksPerSlab(rows.tasksPerSlab());
  const int64_t tasks = rows.outer * tasksPerSlab.divisor, length = rows.pieceLength ? rows.pieceLength : rows.length;
  if (packs) {
    // Two threads' packs fill a 32-byte sector.
    const RowGroup group =
        groupToCache<RowOf<Body, V>>(length + (whole ? 0 : V - 1), length > V ? 2 : 1, Body::kLargestGroup);
    auto kernel = visitRows<Body, V>;
    if constexpr (kCanShift) {
      if (!inPhase) kernel = visitRows<Body, V, Packing::Shifted>;
    }
    return launch(stream, kernel, group.gridFor(tasks), body, rows, group, tasksPerSlab);
  }
  // With an inner dim it is neighbouring rows that are consecutive in memory, so each gets one thread.
  const RowGroup group = rows.inner > 1
                             ? RowGroup{1}
                             : groupToCache<RowOf<Body, 1>>(length, powerOfTwoAtLeast(length / 8, 1, kWarp), kBlock);
  launch(stream, visitRows<Body, 1>, group.gridFor(tasks), body, rows, group, tasksPerSlab);
}

}  // namespace warpstep::cuda
