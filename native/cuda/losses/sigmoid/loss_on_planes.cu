// The reduced sigmoid focal loss of many 16-bit logits such as [N, C, H, W], with no gradient. Its arithmetic alone
// takes longer than the bus, so each multiprocessor has one block, which looks losses up in a table.
//
// A warp takes a strip of 256 pixels through some of the classes. A lane has eight of the pixels: neighbours if one
// aligned access loads them, and otherwise pixels a warp apart. It sets each pixel's positive aside until the end.
#include "cuda/losses/sigmoid/loss_on_planes.h"

#include "cuda/kernel/divider.cuh"
#include "cuda/kernel/total.cuh"
#include "cuda/losses/sigmoid/loss_table.cuh"
#include "cuda/losses/sigmoid/pair_compare.cuh"

namespace warpstep::cuda::sigmoid {
namespace {

constexpr int kThreads = 1024, kWarps = kThreads / kWarp, kPixels = 8, kStripPixels = kWarp * kPixels;

struct Strips {
  int count, classesEach;
  // Split a strip's index into its classes, its pixels and its sample.
  Divider<int32_t> byClassParts, byPixelParts;
};

template <class T, bool Packed>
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
    logits_ = op.logits.as<char>() + ((sample * op.classes + firstClass_) * op.inner + pixel) * sizeof(T);
    // Or the compiler works it out again for every class.
    asm("" : "+l"(logits_));
  }

  // Returns this lane's loss times kSumScale.
  WS_DEVICE float solve() {
    readLabels();
    Pack<T> positives;
#pragma unroll
    for (uint32_t& pair : positives.words) pair = kLossless ^ kSigns;
    float negative = 0;
#pragma unroll 1
    for (int first = 0; first < classes_; first += kBatch) {
      Loaded batch[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) load(min(first + i, classes_ - 1), batch[i]);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i < classes_) negative += LossTable<T>::sum(takeNegatives(first + i, batch[i], positives));
      }
    }
#pragma unroll
    for (uint32_t& pair : positives.words) pair ^= kSigns;
    return negative * op_.negativeAlpha.narrow + LossTable<T>::sum(positives) * op_.alpha.narrow;
  }

 private:
  static constexpr int kStep = Packed ? 1 : kWarp, kBatch = Packed ? 4 : 2;
  static constexpr uint32_t kLossless = LossTable<T>::kLossless, kSigns = 0x8000 * kBothHalves;
  // In place of the label's column among this strip's classes.
  static constexpr unsigned kElsewhere = 0xff;
  using Loaded = std::conditional_t<Packed, Pack<T>, T[kPixels]>;

  WS_DEVICE void readLabels() {
    int64_t labels[kPixels] = {};
    withElementType(Integers{}, op_.labels.values.dtype, [&](auto zero) {
#pragma unroll
      for (int j = 0; j < kPixels; ++j) labels[j] = (op_.labels.values.as<decltype(zero)>() + row_)[j * kStep];
    });
    uint16_t columns[kPixels], ignored[kPixels];
    bool tooLarge = false;
#pragma unroll
    for (int j = 0; j < kPixels; ++j) {
      const bool counts = op_.labels.counts(labels[j]) & (j * kStep >= ownFrom_);
      columns[j] = counts ? min(unsigned(int(labels[j]) - firstClass_), kElsewhere) : kElsewhere;
      ignored[j] = counts ? 0 : UINT16_MAX;
      tooLarge |= (labels[j] >= op_.labels.limit) & (labels[j] != op_.labels.ignoreIndex);
    }
    columns_ = Pack<uint16_t>::of(columns), ignored_ = Pack<uint16_t>::of(ignored);
    if (!tooLarge) return;
#pragma unroll 1
    for (int j = 0; j < kPixels; ++j) {
      // Reports it. One report is enough.
      const int64_t label = op_.labels.at(row_ + j * kStep);
      if (label >= op_.labels.limit && label != op_.labels.ignoreIndex)
        return void(op_.checked(label, row_ + j * kStep));
    }
  }

  WS_DEVICE void load(unsigned column, Loaded& loaded) const {
    // In bytes, which makes it one multiply-add.
    const T* const plane = inGlobalMemory<T>(logits_ + uint64_t(column) * unsigned(op_.inner * sizeof(T)));
    if constexpr (Packed) {
      loaded = Pack<T>::load(plane);
    } else {
#pragma unroll
      for (int j = 0; j < kPixels; ++j) loaded[j] = plane[j * kStep];
    }
  }

  // Moves the class's positives to `positives`.
  WS_DEVICE Pack<T> takeNegatives(int column, const Loaded& loaded, Pack<T>& positives) const {
    Pack<T> logits;
    if constexpr (Packed)
      logits = loaded;
    else
      logits = Pack<T>::of(loaded);
#pragma unroll
    for (int i = 0; i < logits.kWords; ++i) {
      const uint32_t positive = maskOfEqual(columns_.words[i], column * kBothHalves);
      positives.words[i] = blend(positive, logits.words[i], positives.words[i]);
      logits.words[i] = blend(positive | ignored_.words[i], kLossless, logits.words[i]);
    }
    return logits;
  }

  const SigmoidFocal& op_;
  // Of this lane's first pixel.
  char* logits_;
  int64_t row_;
  // This lane leaves out the pixels that are less than this past its first.
  int ownFrom_;
  int firstClass_, classes_;
  // For each pixel. An ignored one has all its bits set in `ignored_`.
  Pack<uint16_t> columns_, ignored_;
};

template <class T, bool Packed>
__global__ void __launch_bounds__(kThreads) sigmoidFocalPlanes(SigmoidFocal op, Strips strips, GridTotal total) {
  awaitEarlierKernels();
  LossTable<T>::fill(op);
  __syncthreads();
  // Strips are dealt out to the blocks in turn, so that each has as many.
  const unsigned warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  float sum = 0;
#pragma unroll 1
  for (unsigned index = warp * gridDim.x + blockIdx.x; index < unsigned(strips.count); index += gridDim.x * kWarps)
    sum += Strip<T, Packed>(op, strips, index).solve();
  total.add(op, sum);
}

template <class T>
bool launchStrips(Stream& stream, const SigmoidFocal& op) {
  // Tuned on an H200. With fewer logits, filling the table costs more than it saves.
  constexpr int kFewestLogits = 1 << 22, kFewestClasses = 8, kMostClasses = 64, kStripsPerWarp = 2;
  constexpr int kSharedBytes = LossTable<T>::kBytes;
  const int64_t pixelParts = divideUp(op.inner, kStripPixels), pixelStrips = op.rows / op.inner * pixelParts;
  if (op.rows * op.classes < kFewestLogits || kSharedBytes > mostDynamicSharedBytes(stream)) return false;
  // The last strip of a plane must not waste more than this kernel saves.
  if (2 * pixelParts * kStripPixels > 3 * op.inner || op.inner < kStripPixels) return false;

  const int blocks = stream.properties().multiprocessors;
  const int64_t toOccupy = pixelStrips * op.classes / (kStripsPerWarp * blocks * kWarps);
  const int64_t classesEach =
      divideUp(op.classes, divideUp(op.classes, std::clamp<int64_t>(toOccupy, kFewestClasses, kMostClasses)));
  const int64_t classParts = divideUp(op.classes, classesEach), count = pixelStrips * classParts;
  if (std::max(count, op.inner) > INT32_MAX) return false;

  const Strips strips{int(count), int(classesEach), Divider<int32_t>(classParts), Divider<int32_t>(pixelParts)};
  const GridTotal total(stream, blocks);
  const bool packed = op.inner % kPixels == 0 && isAligned(op.logits.data);
  const auto kernel = packed ? sigmoidFocalPlanes<T, true> : sigmoidFocalPlanes<T, false>;
  allowSharedBytes(stream, kernel, kSharedBytes);
  launch(stream, kernel, {blocks, kThreads, kSharedBytes}, op, strips, total);
  total.finish(stream, static_cast<const LossOutputs&>(op));
  return true;
}

}  // namespace

bool launchLossOnPlanes(Stream& stream, const SigmoidFocal& op) {
  if (op.grad || !op.reduced || !op.isUnweighted()) return false;
  if (op.logits.dtype == DType::Float16) return launchStrips<Half>(stream, op);
  return op.logits.dtype == DType::BFloat16 && launchStrips<BFloat16>(stream, op);
}

}  // namespace warpstep::cuda::sigmoid
