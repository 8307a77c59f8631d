// Runs a body of rows.cuh on every row of an array, with a group of threads for each row.
#pragma once

#include "cuda/rows/tiles.cuh"

namespace warpstep::cuda {

// How many packs of each input a thread loads together. Groups inside a warp come in powers of two, so a thread may
// have little over half as many.
template <class Body>
constexpr int kPacksAtOnce = !Body::kWrites       ? 4 / Body::kInputs
                             : Body::kInputs == 1 ? 5
                                                  : 3;

// Each group reads its row straight from global memory. A body that only reads passes once, and needs no cache.
template <class Body, Packing Packs>
__global__ void __launch_bounds__(Body::kLargestGroup, 1024 / Body::kLargestGroup)
    visitRows(Body body, RowsOf<Body> rows, RowGroup group, Divider<int64_t> tasksPerSlab) {
  awaitEarlierKernels();
  const int64_t index = group.indexInGrid();
  int64_t slab = index, firstColumn = 0, length = rows.length;
  if (rows.pieceLength) {
    const auto divided = tasksPerSlab(index);
    slab = divided.quotient, firstColumn = divided.remainder * rows.pieceLength;
    length = min(rows.pieceLength, length - firstColumn);
  }
  const bool exists = slab < rows.outer;
  const typename Body::Element* inputs[Body::kInputs];
#pragma unroll
  for (int i = 0; i < Body::kInputs; ++i) inputs[i] = rows.inputs[i] + slab * rows.outerStrides[i] + firstColumn;
  const auto out = rows.out + slab * rows.length + firstColumn;
  const PackedRow<typename Body::Element, Body::kInputs, Packs, Body::kWrites ? kPacksAtOnce<Body> : 0> row(
      group, inputs, exists ? uint32_t(length) : 0, out);
  if (Body::kWrites) row.prefetchRest();
  body(row, RowTask{index, firstColumn, exists}, out);
}

// Enough threads to load a task's packs together, if a group can have so many, and to take its strays.
template <class Body>
RowGroup groupFor(const Stream& stream, const RowsOf<Body>& rows, int64_t tasks) {
  const int64_t threads = divideUp(rows.packsPerTask(), kPacksAtOnce<Body>);
  const int least = rows.template leastThreads<Body::kWrites>();
  if (Body::kWrites) return RowGroup::ofAtLeast(std::max<int64_t>(threads, least), Body::kLargestGroup);
  // While there are rows enough to fill the card many times, fewer threads for each spend less on setting up and on
  // combining.
  const int64_t plenty = 8192 * int64_t(stream.properties().multiprocessors);
  int size = powerOfTwoAtLeast(threads, least, Body::kLargestGroup);
  for (int halvings = 0; halvings < 2 && size > 4 && tasks * size >= 2 * plenty; ++halvings) size /= 2;
  return RowGroup(size);
}

template <Packing Packs, class Body>
void launchGroups(Stream& stream, const Body& body, const RowsOf<Body>& rows) {
  const Divider<int64_t> tasksPerSlab(rows.tasksPerSlab());
  const int64_t tasks = rows.outer * tasksPerSlab.divisor;
  const RowGroup group = groupFor<Body>(stream, rows, tasks);
  launch(stream, visitRows<Body, Packs>, group.gridFor(tasks), body, rows, group, tasksPerSlab);
}

// The inputs of a body that only reads must be in phase.
template <class Body>
void forEachRow(Stream& stream, const Body& body, const RowsOf<Body>& rows) {
  if constexpr (Body::kWrites) {
    if (!rows.areInPhase()) return launchGroups<Packing::Shifted>(stream, body, rows);
  }
  if (suitTiles(rows, Body::kWrites ? 20 : 14 / Body::kInputs))
    launchTiles(stream, body, rows);
  else
    launchGroups<Packing::InPhase>(stream, body, rows);
}

}  // namespace warpstep::cuda
