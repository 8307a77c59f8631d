// Suppression with no read-back, in memory that grows linearly. The boxes are sorted by counting, and cut into chunks
// of 1024. One block settles a chunk from a bit matrix of the clashes inside it; then the whole grid strikes out the
// later boxes that the chunk's survivors suppress. A "word" is 32 boxes that are neighbours in the sorted order.
#include "core/ops/boxes.h"
#include "cuda/kernel/reduce.cuh"

namespace warpstep::cuda {
namespace {

constexpr int kChunkWords = 32, kChunk = kChunkWords * kWarp;
constexpr int kRanksPerWarp = 8;

// `sorted`, `alive` and `clashes` go by rank.
template <class T>
struct Workspace {
  Nms::Candidate<T>* sorted;
  int64_t* keys;
  // [kChunkWords, count]: the earlier boxes of its own chunk that a box clashes with.
  uint32_t* clashes;
  // [kChunkWords]: the boxes kept of the chunk that was settled last.
  uint32_t* survivors;
  // Whether no earlier chunk has suppressed the box.
  uint8_t* alive;

  Workspace(Stream& stream, int64_t count) {
    const int64_t bytesPerBox = sizeof(*sorted) + sizeof(*keys) + kChunkWords * sizeof(*clashes) + sizeof(*alive);
    sorted = reinterpret_cast<Nms::Candidate<T>*>(
        stream.scratch<char>(count * bytesPerBox + kChunkWords * sizeof(*survivors)));
    keys = reinterpret_cast<int64_t*>(sorted + count);
    clashes = reinterpret_cast<uint32_t*>(keys + count);
    survivors = clashes + kChunkWords * count;
    alive = reinterpret_cast<uint8_t*>(survivors + kChunkWords);
  }

  // Which of the `rivals`, a mask over the word that starts at rank `first`, clash with the box of this rank.
  WS_DEVICE uint32_t clashesOf(const Nms& op, int rank, int first, uint32_t rivals) const {
    const Nms::Candidate<T> own = sorted[rank];
    uint32_t found = 0;
    for (; rivals; rivals &= rivals - 1) {
      const int bit = __ffs(rivals) - 1;
      const Nms::Candidate<T> rival = sorted[first + bit];
      found |= uint32_t(op.clash(rival, own)) << bit;
    }
    return found;
  }
};

// For grids with a thread for each pair of a box and a word of a chunk. A block's threads share the word, so they all
// load the same rivals.
struct BoxAndWord {
  int rank, word;

  WS_DEVICE explicit BoxAndWord(int firstRank)
      : rank(firstRank + blockIdx.x / kChunkWords * kBlock + threadIdx.x), word(blockIdx.x % kChunkWords) {}

  static Grid gridFor(int64_t boxes) { return {divideUp(boxes, kBlock) * kChunkWords}; }
};

__global__ void __launch_bounds__(kBlock) makeKeys(Nms op, int64_t* keys) {
  awaitEarlierKernels();
  const int index = blockIdx.x * kBlock + threadIdx.x;
  if (index < op.count) keys[index] = op.keyOf(index);
}

// A box's rank is the number of boxes that go before it. A warp counts them for kRanksPerWarp boxes at once.
template <class T>
__global__ void __launch_bounds__(kBlock) sortByCounting(Nms op, Workspace<T> space) {
  awaitEarlierKernels();
  const int count = int(op.count), lane = threadIdx.x % kWarp;
  const int first = (blockIdx.x * kBlock + threadIdx.x) / kWarp * kRanksPerWarp;
  if (first >= count) return;
  int64_t keys[kRanksPerWarp];
  int before[kRanksPerWarp] = {};
#pragma unroll
  for (int i = 0; i < kRanksPerWarp; ++i) keys[i] = space.keys[min(first + i, count - 1)];
#pragma unroll 4
  for (int other = lane; other < count; other += kWarp) {
    const int64_t key = space.keys[other];
#pragma unroll
    for (int i = 0; i < kRanksPerWarp; ++i) before[i] += key + (other < first + i) > keys[i];
  }
  int rank = 0;
#pragma unroll
  for (int i = 0; i < kRanksPerWarp; ++i) {
    const int total = reduceLanes(before[i]);
    if (lane == i) rank = total;
  }
  if (lane >= kRanksPerWarp || first + lane >= count) return;
  space.sorted[rank] = op.candidate<T>(first + lane);
  space.alive[rank] = 1;
}

template <class T>
__global__ void __launch_bounds__(kBlock) findClashesInChunks(Nms op, Workspace<T> space) {
  awaitEarlierKernels();
  const BoxAndWord own(0);
  if (own.rank >= op.count) return;
  const int first = own.rank / kChunk * kChunk + own.word * kWarp, earlier = own.rank - first;
  const uint32_t rivals = earlier >= kWarp ? ~0u : earlier > 0 ? (1u << earlier) - 1 : 0;
  space.clashes[own.word * op.count + own.rank] = space.clashesOf(op, own.rank, first, rivals);
}

// A thread for each box of the chunk. In each round, a box is kept if it clashes with none that the last round kept.
// A box depends only on earlier ones, so the rounds end at the greedy answer, after as many as the longest chain of
// clashes has boxes.
template <class T>
__global__ void __launch_bounds__(kChunk) settleChunk(Nms op, Workspace<T> space, int first) {
  awaitEarlierKernels();
  __shared__ uint32_t keptWords[kChunkWords];
  const int rank = first + threadIdx.x;
  const bool alive = rank < op.count && space.alive[rank];
  uint32_t clashes[kChunkWords];
#pragma unroll
  for (int word = 0; word < kChunkWords; ++word) clashes[word] = alive ? space.clashes[word * op.count + rank] : 0;

  bool kept = alive, changed;
  do {
    const uint32_t ballot = __ballot_sync(kAllLanes, kept);
    if (threadIdx.x % kWarp == 0) keptWords[threadIdx.x / kWarp] = ballot;
    __syncthreads();
    uint32_t suppressors = 0;
#pragma unroll
    for (int word = 0; word < kChunkWords; ++word) suppressors |= clashes[word] & keptWords[word];
    changed = kept != (alive && !suppressors);
    kept ^= changed;
  } while (__syncthreads_or(changed));

  if (rank < op.count) op.kept.as<uint8_t>()[space.sorted[rank].index] = kept;
  if (threadIdx.x < kChunkWords) space.survivors[threadIdx.x] = keptWords[threadIdx.x];
}

template <class T>
__global__ void __launch_bounds__(kBlock) strikeOutLater(Nms op, Workspace<T> space, int first) {
  awaitEarlierKernels();
  const BoxAndWord own(first + kChunk);
  if (own.rank >= op.count || !space.alive[own.rank]) return;
  if (space.clashesOf(op, own.rank, first + own.word * kWarp, space.survivors[own.word])) space.alive[own.rank] = 0;
}

template <class T>
void suppress(Stream& stream, const Nms& op) {
  const Workspace<T> space(stream, op.count);
  launch(stream, makeKeys, {divideUp(op.count, kBlock)}, op, space.keys);
  launch(stream, sortByCounting<T>, {divideUp(op.count, kBlock / kWarp * kRanksPerWarp)}, op, space);
  launch(stream, findClashesInChunks<T>, BoxAndWord::gridFor(op.count), op, space);
  for (int first = 0; first < op.count; first += kChunk) {
    launch(stream, settleChunk<T>, {1, kChunk}, op, space, first);
    const int64_t later = op.count - first - kChunk;
    if (later > 0) launch(stream, strikeOutLater<T>, BoxAndWord::gridFor(later), op, space, first);
  }
}

}  // namespace
}  // namespace warpstep::cuda

void warpstep::Nms::runOnCuda(cuda::Stream& stream) const {
  dispatch(WideFloats{}, boxes.dtype, [&](auto tag) { cuda::suppress<WS_TYPE(tag)>(stream, *this); });
}
