// The softmax loss on planes or on few classes, against soft targets, or labels that are smoothed and weighted.
//
// A block widens a tile of pixel_tiles.cuh to floats in shared memory, so one kernel serves every mix of dtypes.
// Neighbouring threads then take neighbouring pixels, and turn their logits into the gradient where they lie. Where a
// tile has fewer pixels than threads, a team shares each, taking classes in turn.
#include <numeric>

#include "core/ops/soft_targets.h"
#include "cuda/kernel/staging.cuh"
#include "cuda/kernel/total.cuh"
#include "cuda/losses/pixel_tiles.cuh"
#include "cuda/losses/team.cuh"

namespace warpstep::cuda {
namespace {

constexpr int kThreads = 128, kLongestPack = kPackLength<Half>;

struct Tiling : PixelTiling {
  // From a class to the next.
  Divider<int> pitch;
  // Stretches lie 2^stretchShift floats apart, and the targets `size` floats after the logits.
  int stretchShift, size;
  int teamShift;
  // How many of a warp's rows start in each bank of shared memory.
  int rowsPerBank;
  // Whether the staged targets are not yet what the loss takes.
  bool needsTargetPass;
  // Whether the arrays start on packs.
  bool aligned;
};

WS_DEVICE float* stagedLogits() { return reinterpret_cast<float*>(dynamicShared()); }

struct Tile : PixelTile {
  const SoftmaxFocal& op;
  const Tiling& tiling;

  WS_DEVICE Tile(const SoftmaxFocal& op, const Tiling& tiling, int64_t index)
      : PixelTile(op, tiling, index), op(op), tiling(tiling) {}

  WS_DEVICE void load(Dense array, float* staged) const {
    array.data = inGlobalMemory<char>(array.data);
    withElementType(NarrowFloats{}, array.dtype, [&](auto zero) {
      dispatchOnDevice(isWholePacks(),
                       [&](auto aligned) { loadPacks<decltype(aligned)::value>(array.as<decltype(zero)>(), staged); });
    });
  }

  WS_DEVICE void storeGradient() const {
    withElementType(NarrowFloats{}, op.grad.dtype, [&](auto zero) {
      using T = decltype(zero);
      dispatchOnDevice(isWholePacks(), [&](auto inPacks) {
        constexpr int N = decltype(inPacks)::value ? kPackLength<T> : 1;
#pragma unroll 1
        for (int place = threadIdx.x * N; place < end(); place += kThreads * N) {
          if (along(place) < stretchLength)
            Pack<float, N>::load(stagedLogits() + place).template as<T>().store(op.grad.as<T>() + indexOf(place));
        }
      });
    });
  }

 private:
  // A place is an index in the staged logits.
  WS_DEVICE int end() const { return ((stretches - 1) << tiling.stretchShift) + stretchLength; }
  WS_DEVICE int along(int place) const { return place & ((1 << tiling.stretchShift) - 1); }
  WS_DEVICE int64_t indexOf(int place) const {
    return firstLogit + along(place) + uint64_t(unsigned(place) >> tiling.stretchShift) * unsigned(op.inner);
  }

  WS_DEVICE bool isWholePacks() const {
    return tiling.aligned && (firstLogit | stretchLength | (stretches > 1 ? op.inner : 0)) % kLongestPack == 0;
  }

  template <bool Aligned, class T>
  WS_DEVICE void loadPacks(const T* array, float* staged) const {
    constexpr int N = kPackLength<T>, kBatch = Aligned && sizeof(T) == 4 ? 5 : 3;
#pragma unroll 1
    for (int first = threadIdx.x * N; first < end(); first += kBatch * kThreads * N) {
      Pack<T> packs[kBatch];
#pragma unroll
      for (int i = 0, place = first; i < kBatch; ++i, place += kThreads * N) {
        const int count = place < end() ? min(N, stretchLength - along(place)) : 0;
        packs[i] = Pack<T>::template load<Aligned>(array + indexOf(place), count);
      }
#pragma unroll
      for (int i = 0, place = first; i < kBatch; ++i, place += kThreads * N) {
        if (place < end()) packs[i].template as<float>().storeShared(staged + place);
      }
    }
  }
};

// A staged pixel, as SoftTargetRow reads it.
class TiledClasses {
 public:
  static constexpr bool kMayBeProbabilities = false;
  const Team<kThreads>& team;
  const int64_t row;

  // A team past the tile's pixels has no classes, and only takes part in the barriers and sums.
  WS_DEVICE TiledClasses(const Tile& tile, const Team<kThreads>& team, int pixel)
      : team(team), row(tile.firstRow + min(pixel, tile.pixels - 1)), tiling_(tile.tiling) {
    const SoftmaxFocal& op = tile.op;
    first_ = (placeOfPixel(op, tiling_.pitch, pixel) + team.member * tiling_.pitch.divisor) * sizeof(float);
    count_ = pixel < tile.pixels ? (int(op.classes) - team.member + team.size - 1) >> tiling_.teamShift : 0;
    swizzle_ = team.index % kWarp * tiling_.rowsPerBank / kWarp;
    if (!tiling_.needsTargetPass) return;
    const int32_t label = op.targets ? INT32_MAX : op.labelOf(row);
    ignored_ = label < 0;
    int turn = team.member;
    walk<1>([&](float&, float& target) {
      const int column = turn ^ swizzle_;
      target = smoothed(op, op.targets ? target : float(column == label)) * op.weights.of<float>(column);
      turn += team.size;
    });
  }

  WS_DEVICE bool isIgnored() const { return ignored_; }
  WS_DEVICE bool leads() const { return count_ > 0 && team.member == 0; }

  WS_DEVICE float findLargest() const {
    LargestLogit<float> largest;
    walk([&](float x, float&) { largest = largest + LargestLogit<float>{x}; });
    return team.sum(largest).value;
  }

  // An ignored row is summed like any other, and its sums go unused.
  template <bool WithTargets, class Visit>
  WS_DEVICE void forEach(Visit visit) const {
    walk([&](float x, float& target) { visit(x, WithTargets ? target : 0.f, true); });
  }

  template <class GradientOf>
  WS_DEVICE void writeGradient(GradientOf gradientOf) const {
    walk([&](float& x, float target) {
      const float gradient = gradientOf(x, target, true);
      x = ignored_ ? 0 : gradient;
    });
  }

 private:
  // Calls visit(logit, target) for this member's classes.
  template <int Unroll = 4, class Visit>
  WS_DEVICE void walk(Visit visit) const {
    char* const logits = reinterpret_cast<char*>(stagedLogits());
    char* const targets = reinterpret_cast<char*>(stagedLogits() + tiling_.size);
    const int step = tiling_.pitch.divisor * sizeof(float) << tiling_.teamShift;
#pragma unroll Unroll
    for (int k = 0, bytes = first_; k < count_; ++k, bytes += step) {
      const int at = bytes ^ swizzle_ * int(sizeof(float));
      visit(*reinterpret_cast<float*>(logits + at), *reinterpret_cast<float*>(targets + at));
    }
  }

  const Tiling& tiling_;
  // In bytes.
  int first_;
  int count_;
  // Rows that start in one bank take their classes in different orders: turn k is for class k ^ swizzle_.
  int swizzle_;
  bool ignored_ = false;
};

template <SoftLoss Loss>
__global__ void __launch_bounds__(kThreads, blocksAtOnce(9, kThreads))
    softmaxSoftTiles(SoftmaxFocal op, Tiling tiling, GridTotal total) {
  awaitEarlierKernels();
  const Team<kThreads> team(tiling.teamShift, true);
  const float gradFactor = op.gradFactor<float>();
  float sum = 0;
  for (int64_t index = blockIdx.x; index < tiling.tiles; index += gridDim.x) {
    const Tile tile(op, tiling, index);
    // A loop, which keeps one copy of the code.
#pragma unroll 1
    for (int array = 0; array < (op.targets ? 2 : 1); ++array)
      tile.load(array == 0 ? op.logits : op.targets, stagedLogits() + array * tiling.size);
    __syncthreads();
#pragma unroll 1
    for (int first = 0; first < tile.pixels; first += team.step) {
      TiledClasses classes(tile, team, first + team.index);
      sum += kSumScale<float> *
             SoftTargetRow<float, float, Loss, TiledClasses>(op, classes).solve(classes.row, gradFactor);
    }
    __syncthreads();
    if (!op.grad) continue;
    tile.storeGradient();
    __syncthreads();  // before the next tile is staged over this one
  }
  if (op.reduced) total.add(op, sum);
}

// Whether rows of neighbouring classes are faster here than in softmax_soft_rows.cu.
bool hasFewClasses(const SoftmaxFocal& op) {
  const bool inPacks = op.logits.dtype != DType::Float32 && op.classes % kLongestPack == 0 && op.classes > kLongestPack;
  return op.classes <= kWarp && !inPacks && op.logitGap + op.gradGap == 0;
}

// For tiles of up to `width` pixels, a power of two.
Tiling tilingOf(const SoftmaxFocal& op, int width) {
  constexpr int kOneStretch = 30;
  Tiling tiling{PixelTiling(op, width)};
  tiling.pitch = Divider<int>(tiling.wholeImages ? op.inner : width);
  tiling.stretchShift = tiling.wholeImages ? kOneStretch : __builtin_ctz(width);
  tiling.size = int(roundUp(op.classes * tiling.width, kLongestPack));
  tiling.teamShift = shiftToSplit(kThreads, width, kThreads);
  tiling.rowsPerBank = op.inner == 1 ? int(std::gcd<int64_t>(op.classes, kWarp)) : 1;
  tiling.needsTargetPass = !op.targets || op.targetShare.wide != 1 || op.weights.values;
  tiling.aligned = isAligned(op.logits.data) && isAligned(op.targets.data) && isAligned(op.grad.data);
  return tiling;
}

}  // namespace

bool launchOnSoftTiles(Stream& stream, const SoftmaxFocal& op) {
  // Tuned on an H200.
  constexpr int kTileBytes = 26 * 1024, kBlocksPerMultiprocessor = 48;
  if (!NarrowFloats::has(op.logits.dtype) || !NarrowFloats::has(op.targets.dtype) || op.givenProbabilities)
    return false;
  if (op.inner > INT32_MAX || (op.inner == 1 && !hasFewClasses(op))) return false;

  const int64_t pixelBytes = op.classes * 2 * sizeof(float);
  int width = widestTile(stream, op, std::max<int64_t>(kTileBytes / pixelBytes, kWarp));
  while (width >= kLongestPack && width * pixelBytes > mostDynamicSharedBytes(stream) / 2) width /= 2;
  if (width < kLongestPack) return false;
  const Tiling tiling = tilingOf(op, width);
  const int sharedBytes = 2 * tiling.size * sizeof(float);
  const auto kernel = op.isCrossEntropy()  ? softmaxSoftTiles<SoftLoss::CrossEntropy>
                      : op.gamma.wide == 2 ? softmaxSoftTiles<SoftLoss::Squared>
                                           : softmaxSoftTiles<SoftLoss::Focal>;
  allowSharedBytes(stream, kernel, sharedBytes);
  const GridTotal total(stream, cappedBlocks(stream, tiling.tiles, kBlocksPerMultiprocessor));
  launch(stream, kernel, {total.blocks, kThreads, sharedBytes}, op, tiling, total);
  if (op.reduced) total.finish(stream, static_cast<const LossOutputs&>(op));
  return true;
}

}  // namespace warpstep::cuda
