// Adds rows at indices without floating-point atomics. A stable radix sort by row makes each row's terms one run, in
// the order of their positions, and one thread for each pack of columns sums that run. So that a row with thousands of
// terms does not hold the rest up, every aligned chunk of 32 terms that lies within one run is summed beforehand, and
// likewise every 32 such chunks, and so on. A run then takes at most 62 additions at each level.
#include "core/ops/indexing.h"
#include "cuda/kernel/divider.cuh"
#include "cuda/kernel/pack.cuh"
#include "cuda/kernel/reduce.cuh"

namespace warpstep::cuda {
namespace {

struct alignas(8) Term {
  uint32_t row, position;
};

constexpr int kDigitBits = 8, kDigits = 1 << kDigitBits;

// One pass of the sort. Block t takes the t-th tile of the terms, and its thread d keeps the books of digit d.
struct SortPass {
  IndexAdd op;
  // Null in the first pass, which reads the indices.
  const Term* from;
  Term* to;
  // [tiles, kDigits]
  uint32_t* counts;
  int64_t tileLength;
  int shift;

  WS_DEVICE Term termAt(int64_t at) const { return from ? from[at] : Term{op.rowOf(at), uint32_t(at)}; }
  WS_DEVICE uint32_t digitOf(Term term) const { return term.row >> shift & (kDigits - 1); }
  WS_DEVICE int64_t begin() const { return blockIdx.x * tileLength; }
  WS_DEVICE int64_t end() const { return min(op.count, begin() + tileLength); }
};

__global__ void __launch_bounds__(kDigits) countDigits(SortPass pass) {
  awaitEarlierKernels();
  __shared__ uint32_t counts[kDigits];
  counts[threadIdx.x] = 0;
  __syncthreads();
  for (int64_t at = pass.begin() + threadIdx.x; at < pass.end(); at += kDigits)
    atomicAdd(&counts[pass.digitOf(pass.termAt(at))], 1u);
  __syncthreads();
  pass.counts[blockIdx.x * kDigits + threadIdx.x] = counts[threadIdx.x];
}

__global__ void __launch_bounds__(kDigits) placeByDigit(SortPass pass) {
  awaitEarlierKernels();
  constexpr int kWarps = kDigits / kWarp;
  __shared__ uint32_t totals[kDigits], places[kWarps][kDigits];
  const int own = threadIdx.x, warp = own / kWarp, lane = own % kWarp;

  // This tile's terms of a digit come after all terms of smaller digits, and after earlier tiles' of the same one.
  uint32_t total = 0, next = 0;
#pragma unroll 8
  for (unsigned tile = 0; tile < gridDim.x; ++tile) {
    const uint32_t count = pass.counts[tile * kDigits + own];
    total += count;
    if (tile < blockIdx.x) next += count;
  }
  totals[own] = total;
  __syncthreads();
#pragma unroll 8
  for (int digit = 0; digit < own; ++digit) next += totals[digit];

  for (int64_t first = pass.begin(); first < pass.end(); first += kDigits) {
    const bool exists = first + own < pass.end();
    const Term term = exists ? pass.termAt(first + own) : Term{};
    const uint32_t digit = exists ? pass.digitOf(term) : kDigits;
#pragma unroll
    for (auto& ofWarp : places) ofWarp[own] = 0;
    __syncthreads();
    const unsigned peers = __match_any_sync(kAllLanes, digit);
    const int earlierPeers = __popc(peers & ((1u << lane) - 1));
    if (exists && earlierPeers == 0) places[warp][digit] = __popc(peers);
    __syncthreads();
    // Each warp's count of a digit becomes the place of its first term with that digit.
#pragma unroll
    for (auto& ofWarp : places) {
      const uint32_t count = ofWarp[own];
      ofWarp[own] = next;
      next += count;
    }
    __syncthreads();
    if (exists) pass.to[places[warp][digit] + earlierPeers] = term;
    __syncthreads();
  }
}

constexpr int kChunkBits = 5, kChunkLength = 1 << kChunkBits, kMostLevels = 4;

// Level 0 is the terms, and an item of each further level is the sum of a chunk of the level below.
template <class T, int V>
struct Runs {
  using W = Wide<T>;
  IndexAdd op;
  const Term* terms;
  // The levels from 1 on, one after another, as rows. Only items that lie within one run are filled.
  W* chunkSums;
  int levels;
  Divider<int64_t> packsPerRow;

  WS_INLINE static int64_t itemsBelow(int level, int64_t count) {
    int64_t items = 0;
    for (int lower = 1; lower < level; ++lower) items += count >> lower * kChunkBits;
    return items;
  }
  WS_DEVICE W* sumsOf(int level) const { return chunkSums + itemsBelow(level, op.count) * op.rowLength; }

  // Adds the packs at rowAt(begin), ..., rowAt(end - 1), with several loads in flight.
  template <class RowAt>
  WS_DEVICE static void addRows(W (&sums)[V], int64_t begin, int64_t end, RowAt rowAt) {
    using Loaded = Pack<std::decay_t<decltype(*rowAt(0))>, V>;
    constexpr int kBatch = sizeof(Loaded) > kPackBytes ? 2 : 4;
#pragma unroll 1
    for (int64_t first = begin; first < end; first += kBatch) {
      Loaded loaded[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) loaded[i] = Loaded::load(rowAt(min(first + i, end - 1)), first + i < end);
#pragma unroll
      for (const Loaded& pack : loaded) {
#pragma unroll
        for (int j = 0; j < V; ++j) sums[j] += convert<W>(pack[j]);
      }
    }
  }

  WS_DEVICE void addItems(W (&sums)[V], int level, int64_t begin, int64_t end, int64_t column) const {
    if (level == 0)
      return addRows(sums, begin, end,
                     [&](int64_t at) { return op.x.as<T>() + terms[at].position * op.rowLength + column; });
    const W* items = sumsOf(level) + column;
    addRows(sums, begin, end, [&](int64_t at) { return items + at * op.rowLength; });
  }

  // Where the row's run starts, or would.
  WS_DEVICE int64_t headOf(uint32_t row) const {
    int64_t low = 0;
    for (int64_t high = op.count; low < high;) {
      const int64_t middle = (low + high) / 2;
      if (terms[middle].row < row)
        low = middle + 1;
      else
        high = middle;
    }
    return low;
  }

  // Gallops, since most runs are short, and then bisects.
  WS_DEVICE int64_t endOfRun(int64_t head) const {
    const uint32_t row = terms[head].row;
    int64_t last = head, reach = 1;
    for (; last + reach < op.count && terms[last + reach].row == row; reach *= 2) last += reach;
    for (reach /= 2; reach > 0; reach /= 2) {
      if (last + reach < op.count && terms[last + reach].row == row) last += reach;
    }
    return last + 1;
  }
};

// A thread for each item of the level and pack of columns.
template <class T, int V>
__global__ void __launch_bounds__(kBlock) sumChunks(Runs<T, V> runs, int level) {
  awaitEarlierKernels();
  const auto [item, pack] = runs.packsPerRow(int64_t(blockIdx.x) * kBlock + threadIdx.x);
  const int64_t begin = item << level * kChunkBits, end = (item + 1) << level * kChunkBits;
  if (end > runs.op.count || runs.terms[begin].row != runs.terms[end - 1].row) return;
  Wide<T> sums[V] = {};
  runs.addItems(sums, level - 1, item * kChunkLength, (item + 1) * kChunkLength, pack * V);
  Pack<Wide<T>, V>::of(sums).store(runs.sumsOf(level) + item * runs.op.rowLength + pack * V);
}

// For each pack of columns, a thread for each term, of which only those at the head of a run have work. With `byRow`,
// for far fewer rows than terms, there is one for each row, which searches for its run.
template <class T, int V>
__global__ void __launch_bounds__(kBlock) sumRuns(Runs<T, V> runs, bool byRow) {
  awaitEarlierKernels();
  using W = Wide<T>;
  const IndexAdd& op = runs.op;
  const auto [task, pack] = runs.packsPerRow(int64_t(blockIdx.x) * kBlock + threadIdx.x);
  if (task >= (byRow ? op.rows : op.count)) return;
  const int64_t head = byRow ? runs.headOf(uint32_t(task)) : task, column = pack * V;
  if (head == op.count) return;
  const uint32_t row = runs.terms[head].row;
  if (byRow ? row != task : row == op.rows || (head > 0 && runs.terms[head - 1].row == row)) return;

  // At each level, the items before the run's first whole chunk and after its last. The chunks are the next level's.
  W sums[V] = {};
  int64_t begin = head, end = runs.endOfRun(head);
#pragma unroll 1
  for (int level = 0; begin < end; ++level) {
    const int64_t firstChunk = divideUp(begin, kChunkLength), endChunk = end / kChunkLength;
    const bool isTop = level + 1 == runs.levels || firstChunk >= endChunk;
    runs.addItems(sums, level, begin, isTop ? end : firstChunk * kChunkLength, column);
    if (isTop) break;
    runs.addItems(sums, level, endChunk * kChunkLength, end, column);
    begin = firstChunk, end = endChunk;
  }
  const auto addTo = [&](auto* out) {
    out += row * op.rowLength + column;
    runs.addRows(sums, 0, 1, [&](int64_t) { return out; });
    Pack<std::decay_t<decltype(*out)>, V>::of(sums).store(out);
  };
  if (kIsNarrowFloat<T> && op.out.dtype == dtypeOf<T>())
    addTo(op.out.as<T>());
  else
    addTo(op.out.as<W>());
}

template <class T, int V>
void launchIndexAdd(Stream& stream, const IndexAdd& op) {
  if constexpr (V > 1) {
    if (op.rowLength % V != 0 || !isAligned(op.x.data) || !isAligned(op.out.data))
      return launchIndexAdd<T, 1>(stream, op);
  }
  constexpr int64_t kMostTiles = 256;
  const int64_t tileLength = roundUp(divideUp(op.count, kMostTiles), 2 * kDigits),
                tiles = divideUp(op.count, tileLength);
  // A level is worth its launch if the one below could otherwise have a run of several chunks.
  int levels = 1;
  while (levels < kMostLevels && op.count >> levels * kChunkBits >= 4) ++levels;

  const int64_t sumBytes =
      roundUp(Runs<T, V>::itemsBelow(levels, op.count) * op.rowLength * sizeof(Wide<T>), kPackBytes);
  char* scratch = stream.scratch<char>(sumBytes + 2 * op.count * sizeof(Term) + tiles * kDigits * sizeof(uint32_t));
  Term* const buffers = reinterpret_cast<Term*>(scratch + sumBytes);
  SortPass pass{op, nullptr, buffers, reinterpret_cast<uint32_t*>(buffers + 2 * op.count), tileLength, 0};
  for (; op.rows >> pass.shift > 0; pass.shift += kDigitBits) {
    launch(stream, countDigits, {tiles, kDigits}, pass);
    launch(stream, placeByDigit, {tiles, kDigits}, pass);
    pass.from = pass.to;
    pass.to = pass.to == buffers ? buffers + op.count : buffers;
  }

  const int64_t packs = op.rowLength / V;
  const Runs<T, V> runs{op, pass.from, reinterpret_cast<Wide<T>*>(scratch), levels, Divider<int64_t>(packs)};
  for (int level = 1; level < levels; ++level)
    launch(stream, sumChunks<T, V>, {divideUp((op.count >> level * kChunkBits) * packs, kBlock)}, runs, level);
  const bool byRow = op.rows < op.count / 8;
  launch(stream, sumRuns<T, V>, {divideUp((byRow ? op.rows : op.count) * packs, kBlock)}, runs, byRow);
}

}  // namespace
}  // namespace warpstep::cuda

void warpstep::IndexAdd::runOnCuda(cuda::Stream& stream) const {
  dispatch(Floats{}, x.dtype, [&](auto tag) {
    using T = WS_TYPE(tag);
    cuda::launchIndexAdd<T, cuda::kPackLength<T>>(stream, *this);
  });
}
