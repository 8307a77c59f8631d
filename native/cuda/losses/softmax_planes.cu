// The softmax focal loss on logits such as [N, C, H, W], where each class is a plane and a row is a pixel. Its labels
// may be smoothed.
//
// A block stages a tile of pixel_tiles.cuh in shared memory. Its stretches lie a pitch apart that keeps each as far
// into a pack as it was, so global accesses are full packs whatever the planes' size. Neighbouring threads then take
// neighbouring pixels, or pairs of them, and turn them into their gradient where they lie. Where a tile has fewer
// pixels than threads, a team shares each, taking classes in turn.
#include "cuda/losses/labelled_row.cuh"
#include "cuda/losses/pixel_tiles.cuh"
#include "cuda/losses/row_pieces.cuh"
#include "cuda/losses/row_tiles.cuh"
#include "cuda/losses/team.cuh"

namespace warpstep::cuda {
namespace {

constexpr int kThreads = 128, kLineShift = 3;
static_assert(1 << kLineShift == kPacksPerLine);

struct Tiling : PixelTiling {
  // The elements from a class to the next in a tile.
  int pitch;
  bool plain, smoothed;
  // 2^teamShift threads share a pixel, and 2^storeShift threads store a stretch.
  int teamShift, storeShift;
  int logitPacks, labelBytes;
  Divider<int> byPitch;
};

struct Tile : PixelTile {
  using PixelTile::PixelTile;

  // Calls move(place in global memory, place in the tile, lane, lanes) for the stretches of this thread's group.
  template <class T, class Move>
  WS_DEVICE void forEachStretch(const SoftmaxFocal& op, const Tiling& tiling, int groupShift, T* array, T* staged,
                                Move move) const {
    const int lanes = 1 << groupShift, groups = kThreads >> groupShift;
    int stretch = threadIdx.x >> groupShift;
    array += firstLogit + stretch * op.inner, staged += stretch * tiling.pitch;
#pragma unroll 1
    for (; stretch < stretches; stretch += groups, array += groups * op.inner, staged += groups * tiling.pitch)
      move(array, staged, threadIdx.x & (lanes - 1), lanes);
  }
};

// A value for each of N pixels, which a team combines together.
template <class W, int N, class Combine>
struct PerPixel {
  W of[N];

  WS_DEVICE PerPixel operator+(PerPixel other) const {
#pragma unroll
    for (int j = 0; j < N; ++j) other.of[j] = Combine{}(of[j], other.of[j]);
    return other;
  }
};

template <int N, class Visit>
WS_DEVICE void forEachPixel(Visit visit) {
#pragma unroll
  for (int j = 0; j < N; ++j) visit(j);
}

// Solves N neighbouring pixels whose first class is at `x`, and returns their loss times kSumScale in member 0. With
// InTeams, the whole block calls it.
template <bool InTeams, class T, int N, class W>
WS_DEVICE W solvePixels(const SoftmaxFocal& op, const Tiling& tiling, const Team<kThreads>& team, T* x,
                        int64_t firstRow, bool exists, const int32_t (&labels)[N], W gradFactor) {
  using Unit = Pack<T, N>;
  const int ownClasses = !InTeams ? int(op.classes)
                         : exists ? (int(op.classes) - team.member + team.size - 1) >> tiling.teamShift
                                  : 0;
  // The compiler takes a unit and an element for different memory, so it is kept from moving them past each other.
  const auto forEachClass = [&](auto visit) {
    asm volatile("" ::: "memory");
    T* at = x + team.member * tiling.pitch;
#pragma unroll 4
    for (int k = 0; k < ownClasses; ++k, at += tiling.pitch * team.size) visit(Unit::load(at), at);
    asm volatile("" ::: "memory");
  };
  const auto replaceLabel = [&](int j, W value) {
    if (labels[j] >= 0 && (labels[j] & (team.size - 1)) == team.member)
      x[labels[j] * tiling.pitch + j] = convert<T>(value);
  };

  W labelLogits[N];
  PerPixel<W, N, Maximum> shifts;
  forEachPixel<N>([&](int j) {
    labelLogits[j] = labels[j] < 0 ? W(0) : convert<W>(x[labels[j] * tiling.pitch + j]);
    shifts.of[j] = shiftFrom(labelLogits[j]);
  });
  const auto shiftByMax = [&] {
    forEachClass([&](const Unit& logits, T*) {
      forEachPixel<N>([&](int j) { shifts.of[j] = fmax(shifts.of[j], convert<W>(logits[j])); });
    });
    if (InTeams) shifts = team.sum(shifts);
  };
  PerPixel<W, N, Plus> gaps{}, others;
  if (tiling.smoothed) {
    shiftByMax();
    forEachClass([&](const Unit& logits, T*) {
      forEachPixel<N>([&](int j) { gaps.of[j] += op.evenShare.as<W>() * (shifts.of[j] - convert<W>(logits[j])); });
    });
    if (InTeams) gaps = team.sum(gaps);
  }

  // -∞ takes the label's place, which keeps a test for it out of the loops.
  if (InTeams) __syncthreads();
  forEachPixel<N>([&](int j) { replaceLabel(j, -INFINITY); });
  Powers<T> powers[N];
#pragma unroll 1
  for (bool byMax = kGradientNeedsMax<T> && op.grad && !tiling.smoothed;; byMax = true) {
    if (byMax) shiftByMax();
    forEachPixel<N>([&](int j) { powers[j] = Powers<T>(shifts.of[j]), others.of[j] = 0; });
    forEachClass([&](const Unit& logits, T*) {
      forEachPixel<N>([&](int j) { others.of[j] += powers[j](convert<W>(logits[j])); });
    });
    if (InTeams) others = team.sum(others);
    bool tooLarge = false;
    forEachPixel<N>([&](int j) { tooLarge |= labels[j] >= 0 && others.of[j] > kLargestSumOfPowers; });
    if (byMax || !(InTeams ? __syncthreads_or(tooLarge) : tooLarge)) break;
  }

  W sum = 0;
  SolvedRow<W> solved[N];
  const auto solveAll = [&](bool plain) {
    forEachPixel<N>([&](int j) {
      solved[j] = solveLabelled<W>(op, plain, firstRow + j, labels[j],
                                   {labelLogits[j], shifts.of[j], others.of[j] * powers[j].correction(), gaps.of[j]},
                                   gradFactor);
      sum += kSumScale<W> * solved[j].loss;
      if (!plain && !op.reduced && exists && team.member == 0) op.loss.as<W>()[firstRow + j] = solved[j].loss;
    });
  };
  dispatchOnDevice(tiling.plain, solveAll);

  if (op.grad) {
    forEachPixel<N>([&](int j) { solved[j].other *= powers[j].correction(); });
    forEachClass([&](const Unit& logits, T* at) {
      W grads[N];
      forEachPixel<N>([&](int j) { grads[j] = solved[j].other * powers[j](convert<W>(logits[j])) + solved[j].offset; });
      forEachPixel<N>([&](int j) { grads[j] = labels[j] < 0 ? W(0) : grads[j]; });
      if constexpr (N == 1)
        *at = convert<T>(grads[0]);
      else
        *reinterpret_cast<uint32_t*>(at) = Unit::of(grads).words[0];
    });
    forEachPixel<N>([&](int j) { replaceLabel(j, solved[j].label); });
  }
  return team.member == 0 ? sum : W(0);
}

template <class T, int N, bool InTeams>
__global__ void __launch_bounds__(kThreads, blocksAtOnce(sizeof(T) == 8 ? 4 : 9, kThreads))
    softmaxFocalPlanes(SoftmaxFocal op, Tiling tiling, GridTotal total) {
  awaitEarlierKernels();
  using W = Wide<T>;
  const Team<kThreads> team(InTeams ? tiling.teamShift : 0, true);
  __builtin_assume(threadIdx.x < kThreads);
  const W gradFactor = op.gradFactor<W>();
  W sum = 0;
  for (int64_t index = blockIdx.x; index < tiling.tiles; index += gridDim.x) {
    const Tile tile(op, tiling, index);
    T* const staged = inPhaseWith(op.logits.as<T>() + tile.firstLogit, dynamicShared());
    const int bytes = tile.stretchLength * sizeof(T);
    if (tiling.wholeImages) {
      startCopying<kThreads>(staged, op.logits.as<T>() + tile.firstLogit, bytes, threadIdx.x);
    } else {
      tile.forEachStretch(op, tiling, kLineShift, op.logits.as<T>(), staged, [&](const T* from, T* to, int lane, int) {
        startCopying<kPacksPerLine>(to, from, bytes, lane);
      });
    }
    const char* const givenLabels = op.labels.values.as<char>() + tile.firstRow * tiling.labelBytes;
    char* const stagedLabels = inPhaseWith(givenLabels, dynamicShared() + tiling.logitPacks);
    startCopying<kThreads, 2>(stagedLabels, givenLabels, tile.pixels * tiling.labelBytes, threadIdx.x);
    finishStaging();
    __syncthreads();

#pragma unroll 1
    for (int wanted = team.index * N; wanted < (InTeams ? team.step * N : tile.pixels); wanted += team.step * N) {
      const bool exists = wanted < tile.pixels;
      const int pixel = exists ? wanted : 0;
      int32_t labels[N];
      readLabels(op, stagedLabels, tiling.labelBytes, pixel, tile.firstRow, exists, labels);
      T* const x = staged + placeOfPixel(op, tiling.byPitch, pixel);
      sum += solvePixels<InTeams>(op, tiling, team, x, tile.firstRow + pixel, exists, labels, gradFactor);
    }
    __syncthreads();
    if (!op.grad) continue;
    tile.forEachStretch(
        op, tiling, tiling.storeShift, op.grad.as<T>(), staged,
        [&](T* to, const T* from, int lane, int lanes) { storeTile(to, from, tile.stretchLength, lane, lanes); });
    __syncthreads();  // before the next tile is staged over this one
  }
  if (op.reduced) total.add(op, sum);
}

// For tiles of up to `width` pixels, a power of two, of which a thread takes `pixelsAtOnce`.
Tiling tilingOf(const SoftmaxFocal& op, int width, int pixelsAtOnce) {
  const int size = sizeOf(op.logits.dtype), packLength = kPackBytes / size;
  Tiling tiling{PixelTiling(op, width)};
  tiling.plain = op.reduced && isPlain(op), tiling.smoothed = isSmoothed(op);
  tiling.teamShift = shiftToSplit(kThreads * pixelsAtOnce, width, kThreads);
  tiling.labelBytes = sizeOf(op.labels.values.dtype);
  if (tiling.wholeImages) {
    tiling.pitch = int(op.inner);
    tiling.storeShift = __builtin_ctz(kThreads);
    tiling.logitPacks = stagedPacks(op.classes * tiling.width * size);
  } else {
    // The packs that cover misaligned stretches must not overlap.
    const int skew = int(op.inner % packLength);
    tiling.pitch = skew == 0 && isAligned(op.logits.data) ? width : width + packLength + skew;
    tiling.storeShift = std::max(shiftToSplit(width / packLength, 4), kLineShift);
    tiling.logitPacks = stagedPacks(op.classes * tiling.pitch * size);
  }
  tiling.byPitch = Divider<int>(tiling.pitch);
  return tiling;
}

template <class T, int N>
bool launchTiles(Stream& stream, const SoftmaxFocal& op) {
  // Tuned on an H200.
  constexpr int kTileBytes = 26 * 1024, kMostTileBytes = 44 * 1024, kBlocksPerMultiprocessor = 48;
  const int64_t pixelBytes = op.classes * sizeof(T) + sizeOf(op.labels.values.dtype);
  // Teams cost more than larger tiles do.
  const int64_t fitting =
      std::max(kTileBytes / pixelBytes, std::min<int64_t>(kMostTileBytes / pixelBytes, kThreads * N));
  for (int width = widestTile(stream, op, fitting); width >= kPackLength<T>; width /= 2) {
    if (width * pixelBytes > mostDynamicSharedBytes(stream)) continue;
    const Tiling tiling = tilingOf(op, width, N);
    const int sharedBytes = (tiling.logitPacks + stagedPacks(tiling.width * tiling.labelBytes)) * kPackBytes;
    if (sharedBytes > mostDynamicSharedBytes(stream) / 2) continue;
    const auto kernel = tiling.teamShift > 0 ? softmaxFocalPlanes<T, N, true> : softmaxFocalPlanes<T, N, false>;
    allowSharedBytes(stream, kernel, sharedBytes);
    const GridTotal total(stream, cappedBlocks(stream, tiling.tiles, kBlocksPerMultiprocessor));
    launch(stream, kernel, {total.blocks, kThreads, sharedBytes}, op, tiling, total);
    if (op.reduced) total.finish(stream, static_cast<const LossOutputs&>(op));
    return true;
  }
  return false;
}

}  // namespace

bool launchOnPlanes(Stream& stream, const SoftmaxFocal& op) {
  if (op.givenProbabilities) return false;
  bool launched = false;
  dispatch(Floats{}, op.logits.dtype, [&](auto tag) {
    using T = WS_TYPE(tag);
    const bool inPairs = op.inner % 2 == 0 && isAligned(op.logits.data, 4);
    launched = inPairs ? launchTiles < T, sizeof(T) == 2 ? 2 : 1 > (stream, op) : launchTiles<T, 1>(stream, op);
  });
  return launched;
}

}  // namespace warpstep::cuda
