// The reduced sigmoid focal loss of 16-bit logits such as [N, C, H, W], with no gradient. That is bound by instructions
// alone, and tiles.cu spends too many on finding each pixel's place in a tile.
//
// A warp takes a strip of 256 pixels through up to 50 classes. A lane keeps eight pixels' labels and sums in registers:
// neighbours if one aligned access loads them, and otherwise pixels a warp apart. It adds every element but the label's
// as a negative, and then reads the positives again, from cache.
#include "cuda/kernel/divider.cuh"
#include "cuda/kernel/pack.cuh"
#include "cuda/kernel/prefetch.cuh"
#include "cuda/kernel/total.cuh"
#include "cuda/losses/sigmoid/loss_on_planes.h"
#include "cuda/losses/sigmoid/pair_compare.cuh"

namespace warpstep::cuda::sigmoid {
namespace {

constexpr int kThreads = 128, kPixels = 8, kStripPixels = kWarp * kPixels;
// The cache lines of a strip in one class, and so the classes that a warp prefetches by one instruction.
constexpr int kLines = kWarp / kPacksPerLine, kClassesAhead = kWarp / kLines;

struct Strips {
  int count, classesEach;
  // Split a strip's index into its classes, its pixels and its sample.
  Divider<int32_t> byClassParts, byPixelParts;
};

template <class T, bool Squared, bool Packed>
class Strip {
 public:
  WS_DEVICE Strip(const SigmoidFocal& op, const Strips& strips, int index) : op_(op) {
    const auto [rest, classPart] = strips.byClassParts(index);
    const auto [sample, pixelPart] = strips.byPixelParts(rest);
    // A plane's last strip is moved back to end with it, and leaves out the pixels that the one before has.
    const int wanted = pixelPart * kStripPixels, start = min(wanted, int(op.inner) - kStripPixels);
    const int pixel = start + threadIdx.x % kWarp * (Packed ? kPixels : 1);
    ownFrom_ = wanted - pixel;
    firstClass_ = classPart * strips.classesEach;
    classes_ = min(strips.classesEach, int(op.classes) - firstClass_);
    row_ = sample * op.inner + pixel;
    logits_ = op.logits.as<T>() + ((sample * op.classes + firstClass_) * op.inner + pixel);
  }

  // Returns this lane's loss times kSumScale.
  WS_DEVICE float solve() {
    // Classes are taken in pairs, after an odd one.
    const int odd = classes_ % 2;
    Loaded single, pair[2];
    load(logits_, single);
    // If the strip has only one class, this reads it again.
    loadPair(logits_ + min(odd, classes_ - 1) * op_.inner, classes_ > 1 ? op_.inner : 0, pair);
    if (int(threadIdx.x % kWarp / kLines) < classes_) prefetchToL2(lineOf(0));
    readLabels();
    float negatives[kPixels] = {}, negative = 0, positive = 0;
    if (odd) addClass(0, widen(single), negatives);
    addPairs(odd, pair, negatives);

    const unsigned planeBytes = unsigned(op_.inner) * sizeof(T);
    float positives[kPixels];
#pragma unroll
    for (int j = 0; j < kPixels; ++j) {
      const char* plane = reinterpret_cast<const char*>(logits_) + uint64_t(unsigned(columnOf(j))) * planeBytes;
      positives[j] = columnOf(j) < classes_ ? convert<float>(reinterpret_cast<const T*>(plane)[j * kStep]) : INFINITY;
    }
#pragma unroll
    for (int j = 0; j < kPixels; ++j) {
      if (columnOf(j) != kIgnored) negative += negatives[j];
      positive += sigmoidFocalTerm<Squared>(-positives[j], positives[j] < 0, op_).loss;
    }
    if (Packed && ownFrom_ > 0) return 0;
    if (negative == INFINITY || positive == INFINITY) return solveWithoutOverflow();
    return kSumScale<float> * negative * op_.negativeAlpha.narrow + kSumScale<float> * positive * op_.alpha.narrow;
  }

 private:
  static constexpr int kStep = Packed ? 1 : kWarp;
  using Loaded = std::conditional_t<Packed, Pack<T>, T[kPixels]>;
  // In place of the label's column among this strip's classes.
  static constexpr int kElsewhere = 0xfe, kIgnored = 0xff;

  WS_DEVICE int columnOf(int j) const { return columns_[j]; }

  WS_DEVICE void readLabels() {
    int64_t labels[kPixels] = {};
    withElementType(Integers{}, op_.labels.values.dtype, [&](auto zero) {
#pragma unroll
      for (int j = 0; j < kPixels; ++j) labels[j] = (op_.labels.values.as<decltype(zero)>() + row_)[j * kStep];
    });
    uint16_t columns[kPixels];
    bool tooLarge = false;
#pragma unroll
    for (int j = 0; j < kPixels; ++j) {
      const bool counts = op_.labels.counts(labels[j]) & (Packed || j * kStep >= ownFrom_);
      columns[j] = counts ? min(unsigned(int(labels[j]) - firstClass_), kElsewhere) : kIgnored;
      tooLarge |= (labels[j] >= op_.labels.limit) & (labels[j] != op_.labels.ignoreIndex);
    }
    columns_ = Pack<uint16_t>::of(columns);
    // Or the compiler keeps the eight halves in registers, and packs them again for every class.
#pragma unroll
    for (uint32_t& word : columns_.words) asm("" : "+r"(word));
    if (!tooLarge) return;
#pragma unroll 1
    for (int j = 0; j < kPixels; ++j) {
      // Reports it. One report is enough.
      const int64_t label = op_.labels.at(row_ + j * kStep);
      if (label >= op_.labels.limit && label != op_.labels.ignoreIndex)
        return void(op_.checked(label, row_ + j * kStep));
    }
  }

  struct Widened {
    float values[kPixels];
    bool aboveZero[kPixels];
  };

  WS_DEVICE static void load(const T* plane, Loaded& loaded) {
    if constexpr (Packed) {
      loaded = Pack<T>::load(plane);
    } else {
#pragma unroll
      for (int j = 0; j < kPixels; ++j) loaded[j] = plane[j * kStep];
    }
  }
  WS_DEVICE static void loadPair(const T* plane, int64_t step, Loaded (&pair)[2]) {
    load(plane, pair[0]);
    load(plane + step, pair[1]);
  }

  WS_DEVICE static Widened widen(const Loaded& loaded) {
    Widened widened;
#pragma unroll
    for (int j = 0; j < kPixels; ++j) {
      widened.values[j] = convert<float>(loaded[j]);
      widened.aboveZero[j] = widened.values[j] > 0;
    }
    if constexpr (Packed) findAboveZero(loaded, widened.aboveZero);
    return widened;
  }

  WS_DEVICE void addClass(int column, const Widened& logits, float (&sums)[kPixels]) const {
    bool negative[kPixels];
#pragma unroll
    for (int j = 0; j < kPixels; ++j) {
      if (j % 2 == 0) findUnequal(columns_.words[j / 2], column * 0x10001, negative + j);
      const float sum = sums[j] + sigmoidFocalTerm<Squared>(logits.values[j], logits.aboveZero[j], op_).loss;
      sums[j] = negative[j] ? sum : sums[j];
    }
  }

  // Lanes 4k to 4k + 3 each have a line of the strip in class `first` + k.
  WS_DEVICE const T* lineOf(int first) const {
    const int lane = threadIdx.x % kWarp;
    return logits_ - lane * (Packed ? kPixels : 1) + lane % kLines * (kStripPixels / kLines) +
           (first + lane / kLines) * op_.inner;
  }

  // The next pair is on its way to registers while one is summed, and later ones to L2.
  WS_DEVICE void addPairs(int first, Loaded (&pair)[2], float (&sums)[kPixels]) const {
    const T* plane = logits_ + first * op_.inner;
    const T* ahead = lineOf(kClassesAhead);
    int prefetched = kClassesAhead + threadIdx.x % kWarp / kLines;
    const int prefetchEnd = threadIdx.x % kWarp < 2 * kLines ? classes_ : 0;
#pragma unroll 1
    for (int column = first; column < classes_; column += 2) {
      const Widened logits[] = {widen(pair[0]), widen(pair[1])};
      plane += 2 * op_.inner;
      asm("" : "+l"(plane));
      __builtin_assume(__isGlobal(plane));
      if (column + 2 < classes_) loadPair(plane, op_.inner, pair);
      if (prefetched < prefetchEnd) prefetchToL2(ahead);
      prefetched += 2, ahead += 2 * op_.inner;
      addClass(column, logits[0], sums);
      addClass(column + 1, logits[1], sums);
    }
  }

  // The loop above cannot spare an instruction to scale each loss before it is added.
  WS_DEVICE float solveWithoutOverflow() const {
    float sum = 0;
#pragma unroll 1
    for (int j = 0; j < kPixels; ++j) {
      const int64_t label = op_.labels.at(row_ + j * kStep);
      if (j * kStep < ownFrom_ || !op_.labels.counts(label)) continue;
#pragma unroll 1
      for (int column = 0; column < classes_; ++column) {
        const float x = convert<float>(logits_[column * op_.inner + j * kStep]);
        sum += kSumScale<float> * op_.solveElement<Squared>(x, firstClass_ + column == label, 1.f, 0.f).loss;
      }
    }
    return sum;
  }

  const SigmoidFocal& op_;
  // Of this lane's first pixel.
  const T* logits_;
  int64_t row_;
  // This lane leaves out the pixels that are less than this past its first.
  int ownFrom_;
  int firstClass_, classes_;
  Pack<uint16_t> columns_;
};

template <class T, bool Squared, bool Packed>
__global__ void __launch_bounds__(kThreads, 6) sigmoidFocalPlanes(SigmoidFocal op, Strips strips, GridTotal total) {
  awaitEarlierKernels();
  constexpr int kWarps = kThreads / kWarp;
  float sum = 0;
#pragma unroll 1
  for (unsigned index = blockIdx.x * kWarps + __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
       index < unsigned(strips.count); index += gridDim.x * kWarps)
    sum += Strip<T, Squared, Packed>(op, strips, index).solve();
  total.add(op, sum);
}

}  // namespace

bool launchLossOnPlanes(Stream& stream, const SigmoidFocal& op) {
  // Tuned on an H200.
  constexpr int kMostClasses = 50, kBlocksPerMultiprocessor = 64;
  using SixteenBits = TypeList<Half, BFloat16>;
  if (!SixteenBits::has(op.logits.dtype) || op.grad || !op.reduced || !op.isUnweighted()) return false;
  const int64_t classParts = divideUp(op.classes, kMostClasses), pixelParts = divideUp(op.inner, kStripPixels);
  const int64_t count = op.rows / op.inner * pixelParts * classParts;
  // The last strip of a plane must not waste more than this kernel saves.
  if (4 * pixelParts * kStripPixels > 5 * op.inner || op.inner < kStripPixels || std::max(count, op.inner) > INT32_MAX)
    return false;

  const Strips strips{int(count), int(divideUp(op.classes, classParts)), Divider<int32_t>(classParts),
                      Divider<int32_t>(pixelParts)};
  const GridTotal total(stream, cappedBlocks(stream, divideUp(count, kThreads / kWarp), kBlocksPerMultiprocessor));
  const bool packed = op.inner % kPixels == 0 && isAligned(op.logits.data);
  dispatch(SixteenBits{}, op.logits.dtype, [&](auto tag) {
    dispatchFlag(op.gamma.wide == 2, [&](auto squared) {
      using T = WS_TYPE(tag);
      constexpr bool kSquared = decltype(squared)::value;
      const auto kernel = packed ? sigmoidFocalPlanes<T, kSquared, true> : sigmoidFocalPlanes<T, kSquared, false>;
      launch(stream, kernel, {total.blocks, kThreads}, op, strips, total);
    });
  });
  total.finish(stream, static_cast<const LossOutputs&>(op));
  return true;
}

}  // namespace warpstep::cuda::sigmoid
