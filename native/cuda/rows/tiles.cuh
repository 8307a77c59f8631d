// Short rows, which packs do not divide well. A block moves a tile of them into shared memory in packs, its groups work
// on the rows there, and the results replace input 0 and leave as packs.
#pragma once

#include "cuda/kernel/divider.cuh"
#include "cuda/kernel/staging.cuh"
#include "cuda/rows/rows.cuh"

namespace warpstep::cuda {

constexpr int kRowTileBytes = 24 * 1024;

// Without cached chunks it is read again in every pass.
template <class Body, int Cached = 0, int N = 4>
using StagedRowOf = ElementRow<typename Body::Element, Body::kInputs, uint32_t, Cached, (Cached > 0), N>;

// The `count` rows of a tile in shared memory. A row starts `rowStep` elements after the one before it, and its
// elements are `step` apart.
template <class Body>
struct RowTile {
  using T = typename Body::Element;
  T* memory;
  int64_t firstRow;
  int count, length, rowStep, step, inputStep;

  // Up to `most` consecutive rows, which are one run of packs.
  WS_DEVICE static RowTile ofRun(T* memory, const RowsOf<Body>& rows, int64_t firstRow, int most) {
    const int length = int(rows.length);
    return {memory, firstRow, int(min(int64_t(most), rows.outer - firstRow)), length, length, 1, most * length};
  }

  WS_DEVICE T* input(int i) const { return memory + i * inputStep; }

  WS_DEVICE void startLoadingRun(const Body& body, const RowsOf<Body>& rows, int threads) const {
#pragma unroll
    for (int i = 0; i < Body::kInputs; ++i) {
      startStaging(reinterpret_cast<uint4*>(input(i)), rows.inputs[i] + firstRow * length,
                   count * length * int(sizeof(T)), threadIdx.x, threads);
    }
    if constexpr (kPrefetches<Body>) {
#pragma unroll 1
      for (int row = threadIdx.x * Body::kRowsPerSector; row < count; row += threads * Body::kRowsPerSector)
        body.prefetch(firstRow + row);
    }
  }

  WS_DEVICE void storeRun(const RowsOf<Body>& rows, int threads) const {
    constexpr int V = kPackLength<T>;
    T* const out = rows.out + firstRow * length;
    const int elements = count * length, whole = elements / V * V;
    for (int at = threadIdx.x * V; at < whole; at += threads * V) Pack<T>::load(memory + at).store(out + at);
    if (const int at = whole + threadIdx.x; at < elements) out[at] = memory[at];
  }

  // Clears the room for rows that a run lacks.
  WS_DEVICE void clearRest(int threads) const {
#pragma unroll 1
    for (int at = count * length + threadIdx.x; at < inputStep; at += threads) {
#pragma unroll
      for (int i = 0; i < Body::kInputs; ++i) input(i)[at] = T{};
    }
  }

  // The groups lie within warps. `more` are further arguments for the body. Groups left without a row get an empty one,
  // unless rows are cached: then they take cleared ones, so that every row has the same tests for its columns.
  template <class AnyRow, class... More>
  WS_DEVICE void visit(const Body& body, RowGroup group, int threads, More&... more) const {
#pragma unroll 1
    for (int first = 0; first < count; first += threads >> group.memberBits) {
      const int own = first + group.indexInBlock();
      visitRow<AnyRow>(body, group.withinWarp(), own, own < count, more...);
    }
  }

  // Each thread has rows to itself, which are single chunks of N.
  template <int N>
  WS_DEVICE void visitAlone(const Body& body) const {
#pragma unroll 1
    for (int own = threadIdx.x; own < count; own += kBlock)
      visitRow<StagedRowOf<Body, 1, N>>(body, RowGroup(1), own, true);
  }

  template <class AnyRow, class... More>
  WS_DEVICE void visitRow(const Body& body, RowGroup group, int own, bool exists, More&... more) const {
    __builtin_assume(length > 0);
    const T* inputs[Body::kInputs];
#pragma unroll
    for (int i = 0; i < Body::kInputs; ++i) inputs[i] = input(i) + own * rowStep;
    const AnyRow row(group, inputs, exists || AnyRow::kAllCached ? length : 0, step, body.padding());
    body(row, RowTask{firstRow + own, 0, exists}, memory + own * rowStep, more...);
  }
};

// Rows up to this long cannot pay for loops and shuffles, so each is one thread's single chunk.
template <class Body>
constexpr int kLongestAlone = std::max(4, 2 * kPackLength<typename Body::Element> / Body::kInputs);

template <class Body>
constexpr int kTilesAtOnce = sizeof(typename Body::Element) == 8 ? 4
                             : Body::kWrites                     ? 5
                                                                 : 6;

template <class Body, class T = typename Body::Element>
__global__ void __launch_bounds__(kBlock, blocksAtOnce(kTilesAtOnce<Body>, kBlock))
    visitTiles(Body body, RowsOf<Body> rows, RowGroup group, int tileRows) {
  awaitEarlierKernels();
  const auto tile =
      RowTile<Body>::ofRun(reinterpret_cast<T*>(dynamicShared()), rows, int64_t(blockIdx.x) * tileRows, tileRows);
  tile.startLoadingRun(body, rows, kBlock);
  finishStaging();
  __syncthreads();

  constexpr int kLongest = kLongestAlone<Body>;
  if (tile.length > kLongest)
    tile.template visit<StagedRowOf<Body>>(body, group, kBlock);
  else if (sizeof(T) == 2 && tile.length == 2)
    tile.template visitAlone<2>(body);
  else if (kLongest == 4 || tile.length <= 4)
    tile.template visitAlone<4>(body);
  else if (kLongest == 8 || tile.length <= 8)
    tile.template visitAlone<8>(body);
  else
    tile.template visitAlone<16>(body);

  if constexpr (Body::kWrites) {
    __syncthreads();
    tile.storeRun(rows, kBlock);
  }
}

// Rows of up to `mostPacks` suit tiles if they have strays, and those of whole packs only if they are very short.
template <class T, int Inputs>
bool suitTiles(const Rows<T, Inputs>& rows, int mostPacks) {
  return rows.length > 0 && rows.length <= (rows.areWhole() ? (rows.out ? 2 : 3) / Inputs : mostPacks) * rows.V &&
         rows.areOneRun();
}

template <class Body>
void launchTiles(Stream& stream, const Body& body, const RowsOf<Body>& rows) {
  const int rowBytes = int(rows.length * sizeof(*rows.out)) * Body::kInputs;
  // The fewest threads for a row that keep the tile small. Rows whose bytes have a large power of two in them would
  // start in the same banks, and get more.
  const int spread =
      rows.length <= kLongestAlone<Body> ? 1 : int((rows.length & -rows.length) * sizeof(*rows.out) / 16);
  const RowGroup group(
      powerOfTwoAtLeast(std::max<int64_t>(spread, divideUp(kBlock * rowBytes, kRowTileBytes)), 1, kWarp));
  // At least 8 rows, so that every tile starts on a pack.
  const int rowsAtOnce = kBlock / group.size;
  const int64_t roundsToFillCard = rows.outer / (int64_t(rowsAtOnce) * stream.properties().multiprocessors);
  const int64_t rounds = std::min<int64_t>(kRowTileBytes / (rowsAtOnce * rowBytes), roundsToFillCard);
  const int tileRows = rowsAtOnce * int(std::max<int64_t>(1, rounds));
  launch(stream, visitTiles<Body>, {divideUp(rows.outer, tileRows), kBlock, tileRows * rowBytes}, body, rows, group,
         tileRows);
}

}  // namespace warpstep::cuda
