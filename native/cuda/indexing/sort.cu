// A stable radix sort, 8 bits in each pass. A block takes a tile of 4096 terms, each of its warps 256 in a row, and
// thread d keeps the counts of digit d. One kernel counts each tile's digits. Another sorts each tile in shared memory,
// so that it writes the terms of a digit side by side, after those of smaller digits and of earlier tiles.
#include "cuda/indexing/sort.h"

#include "cuda/indexing/indices.cuh"
#include "cuda/kernel/pack.cuh"
#include "cuda/kernel/reduce.cuh"

namespace warpstep::cuda {
namespace {

constexpr int kDigitBits = 8, kDigits = 1 << kDigitBits;
constexpr int kThreads = 512, kWarps = kThreads / kWarp, kTermsPerThread = 8, kTileLength = kThreads * kTermsPerThread;
// Every block adds up the counts of all groups of tiles. Up to here, each tile is a group of its own.
constexpr int kMostGroups = 64;

struct SortPass {
  IndexAdd op;
  // Null in the first pass, which reads the indices.
  const Term* from;
  Term* to;
  // [tiles, kDigits] and [groups, kDigits], which are one array if a group is one tile.
  uint32_t *tileCounts, *groupCounts;
  int tiles, tilesPerGroup, groups;
  int shift;

  WS_DEVICE uint32_t digitOf(Term term) const { return term.row >> shift & (kDigits - 1); }

  // Terms past the end have the last digit, so they stay past the end.
  WS_DEVICE void load(Term (&terms)[kTermsPerThread]) const {
    const uint32_t first =
        blockIdx.x * kTileLength + threadIdx.x / kWarp * (kWarp * kTermsPerThread) + threadIdx.x % kWarp;
    int64_t indices[kTermsPerThread];
    if (!from) loadIndices(indices, op.indices, first, kWarp, op.count);
#pragma unroll
    for (int i = 0; i < kTermsPerThread; ++i) {
      const uint32_t at = first + i * kWarp;
      terms[i] = {UINT32_MAX, at};
      if (at < uint32_t(op.count)) terms[i] = from ? from[at] : Term{op.rowOf(indices[i]), at};
    }
  }
};

__global__ void __launch_bounds__(kThreads) countDigits(SortPass pass) {
  awaitEarlierKernels();
  __shared__ uint32_t counts[kDigits];
  Term terms[kTermsPerThread];
  pass.load(terms);
  if (threadIdx.x < kDigits) counts[threadIdx.x] = 0;
  __syncthreads();
#pragma unroll
  for (const Term& term : terms) atomicAdd(&counts[pass.digitOf(term)], 1u);
  __syncthreads();
  if (threadIdx.x < kDigits) pass.tileCounts[blockIdx.x * kDigits + threadIdx.x] = counts[threadIdx.x];
}

// A block for each group. It totals the group's counts, and replaces each tile's by those of the tiles before it.
__global__ void __launch_bounds__(kDigits) countGroups(SortPass pass) {
  awaitEarlierKernels();
  constexpr int kBatch = 16;
  const int first = blockIdx.x * pass.tilesPerGroup, tiles = min(pass.tilesPerGroup, pass.tiles - first);
  uint32_t* own = pass.tileCounts + first * kDigits + threadIdx.x;
  uint32_t total = 0;
#pragma unroll 1
  for (int tile = 0; tile < tiles; tile += kBatch, own += kBatch * kDigits) {
    uint32_t counts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) counts[i] = tile + i < tiles ? own[i * kDigits] : 0;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (tile + i < tiles) own[i * kDigits] = total;
      total += counts[i];
    }
  }
  pass.groupCounts[blockIdx.x * kDigits + threadIdx.x] = total;
}

// Adds each digit's count in all groups to `totals`, and in the groups before this block's to `earlier`.
WS_DEVICE void addGroups(const SortPass& pass, uint32_t* totals, uint32_t* earlier) {
  constexpr int kThreadsPerGroup = kDigits / 4, kGroupsAtOnce = kThreads / kThreadsPerGroup;
  const int ownGroup = blockIdx.x / pass.tilesPerGroup, quad = threadIdx.x % kThreadsPerGroup;
  uint32_t all[4] = {}, before[4] = {};
#pragma unroll
  for (int i = 0; i < kMostGroups / kGroupsAtOnce; ++i) {
    const int group = i * kGroupsAtOnce + threadIdx.x / kThreadsPerGroup;
    const auto counts = Pack<uint32_t>::load(pass.groupCounts + group * kDigits + 4 * quad, group < pass.groups);
#pragma unroll
    for (int j = 0; j < 4; ++j) all[j] += counts[j], before[j] += group < ownGroup ? counts[j] : 0;
  }
#pragma unroll
  for (int j = 0; j < 4; ++j) atomicAdd(&totals[4 * quad + j], all[j]), atomicAdd(&earlier[4 * quad + j], before[j]);
}

// The lanes that have the same digit. Ballots are faster than match.any when most digits differ.
WS_DEVICE unsigned lanesWith(uint32_t digit) {
  unsigned lanes = kAllLanes;
#pragma unroll
  for (int bit = 0; bit < kDigitBits; ++bit) {
    const bool isSet = digit >> bit & 1;
    const unsigned set = __ballot_sync(kAllLanes, isSet);
    lanes &= isSet ? set : ~set;
  }
  return lanes;
}

// The sum of the values of the threads before this one. The whole block calls it.
WS_DEVICE uint64_t sumOfEarlierThreads(uint64_t value) {
  __shared__ uint64_t warpSums[kWarps];
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  uint64_t sum = value;
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const uint64_t lower = __shfl_up_sync(kAllLanes, sum, distance);
    if (lane >= distance) sum += lower;
  }
  if (lane == kWarp - 1) warpSums[warp] = sum;
  __syncthreads();
#pragma unroll
  for (int other = 0; other < kDigits / kWarp; ++other) sum += other < warp ? warpSums[other] : 0;
  return sum - value;
}

__global__ void __launch_bounds__(kThreads, 2) placeByDigit(SortPass pass) {
  awaitEarlierKernels();
  __shared__ Term sorted[kTileLength];
  // First each warp's count of a digit, and then the place in `sorted` of its first term with that digit.
  __shared__ uint16_t ofWarps[kWarps][kDigits];
  // `starts` ends up as what to add to a place in `sorted` for the place in the result.
  __shared__ uint32_t totals[kDigits], starts[kDigits];
  const int own = threadIdx.x, lane = own % kWarp;
  const bool keepsDigit = own < kDigits;
  uint16_t* ofWarp = ofWarps[own / kWarp];

  Term terms[kTermsPerThread];
  pass.load(terms);
#pragma unroll
  for (int i = 0; i < kDigits / kWarp; ++i) ofWarp[i * kWarp + lane] = 0;
  if (keepsDigit) {
    totals[own] = 0;
    starts[own] = pass.tilesPerGroup > 1 ? pass.tileCounts[blockIdx.x * kDigits + own] : 0;
  }
  __syncthreads();
  if (pass.tiles > 1) addGroups(pass, totals, starts);

  int ranks[kTermsPerThread];
#pragma unroll
  for (int i = 0; i < kTermsPerThread; ++i) {
    const uint32_t digit = pass.digitOf(terms[i]);
    const unsigned peers = lanesWith(digit);
    ranks[i] = ofWarp[digit] + __popc(peers & ((1u << lane) - 1));
    __syncwarp();
    if (peers >> lane == 1) ofWarp[digit] = uint16_t(ranks[i] + 1);
    __syncwarp();
  }
  __syncthreads();

  // One scan serves two counts: the digit's in all tiles, in the high word, and in this one.
  uint32_t inTile = 0, inAll = 0;
  if (keepsDigit) {
#pragma unroll
    for (const auto& counts : ofWarps) inTile += counts[own];
    inAll = pass.tiles > 1 ? totals[own] : inTile;
  }
  const uint64_t smaller = sumOfEarlierThreads(uint64_t(inAll) << 32 | inTile);
  if (keepsDigit) {
    uint32_t place = uint32_t(smaller);
    starts[own] += uint32_t(smaller >> 32) - place;
#pragma unroll
    for (auto& counts : ofWarps) {
      const uint32_t count = counts[own];
      counts[own] = uint16_t(place);
      place += count;
    }
  }
  __syncthreads();

#pragma unroll
  for (int i = 0; i < kTermsPerThread; ++i) sorted[ofWarp[pass.digitOf(terms[i])] + ranks[i]] = terms[i];
  __syncthreads();
  const uint32_t length = uint32_t(pass.op.count) - blockIdx.x * kTileLength;
#pragma unroll
  for (int i = 0; i < kTermsPerThread; ++i) {
    const uint32_t place = i * kThreads + own;
    const Term term = sorted[place];
    if (place < length) pass.to[starts[pass.digitOf(term)] + place] = term;
  }
}

int64_t countsLength(int64_t count) { return (divideUp(count, kTileLength) + kMostGroups) * kDigits; }

}  // namespace

int64_t sortScratchBytes(int64_t count) { return countsLength(count) * sizeof(uint32_t) + 2 * count * sizeof(Term); }

const Term* sortTerms(Stream& stream, const IndexAdd& op, char* scratch) {
  const int tiles = int(divideUp(op.count, kTileLength));
  const int tilesPerGroup = tiles <= kMostGroups ? 1 : int(divideUp(tiles, kMostGroups / 2));
  const int groups = int(divideUp(tiles, tilesPerGroup));
  auto* const counts = reinterpret_cast<uint32_t*>(scratch);
  auto* const groupCounts = tilesPerGroup > 1 ? counts + tiles * kDigits : counts;
  auto* const buffers = reinterpret_cast<Term*>(counts + countsLength(op.count));
  SortPass pass{op, nullptr, buffers, counts, groupCounts, tiles, tilesPerGroup, groups, 0};
  for (; op.rows >> pass.shift > 0; pass.shift += kDigitBits) {
    if (tiles > 1) launch(stream, countDigits, {tiles, kThreads}, pass);
    if (tilesPerGroup > 1) launch(stream, countGroups, {groups, kDigits}, pass);
    launch(stream, placeByDigit, {tiles, kThreads}, pass);
    pass.from = pass.to;
    pass.to = pass.to == buffers ? buffers + op.count : buffers;
  }
  return pass.from;
}

}  // namespace warpstep::cuda
