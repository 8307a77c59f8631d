// Tiles for any layout. The logits are [outer, classes, inner], and a tile is a box in those three dims: several whole
// slices of the outer dim if they fit, and otherwise some classes of some pixels of one.
#pragma once

#include "cuda/kernel/divider.cuh"
#include "cuda/losses/sigmoid/tile.cuh"

namespace warpstep::cuda::sigmoid {

// One dim, cut into `count` parts. Only the last may be shorter than `length`.
struct Cut {
  int length, lastLength;
  Divider<int32_t> count;

  Cut() = default;
  Cut(int64_t extent, int64_t most) : length(int(std::clamp<int64_t>(extent, 1, most))) {
    const int64_t parts = std::max<int64_t>(divideUp(extent, length), 1);
    require(parts <= INT32_MAX, "the tensor is too large for one launch");
    lastLength = int(extent - (parts - 1) * length);
    count = Divider<int32_t>(parts);
  }
  // Into parts of nearly one length, which is a multiple of `unit`.
  static Cut evenly(int64_t extent, int64_t most, int unit) {
    return {extent, roundUp(divideUp(extent, divideUp(extent, most)), unit)};
  }

  WS_DEVICE int lengthOf(int part) const { return part == count.divisor - 1 ? lastLength : length; }
};

enum class Runs {
  One,
  // The tile has only some pixels of each plane.
  PerClass,
  // There are gaps between the rows.
  PerRow,
};

struct BoxTiling {
  Cut outers, classes, pixels;
  int64_t tiles;
  // In a part of the outer dim.
  uint64_t rowsPerPart, elementsPerPart;
  Runs runs;
  // By a tile's pixels, and by its classes × pixels.
  Divider<int32_t> byPixels, bySlice;
  // The most that a tile has.
  int packs, rows;
  // The packs that each run takes, if there are several.
  int pitch;
  Divider<int32_t> byPitch;
  // How many slots lie between neighbours along the outer dim and along the classes, if their runs start at the same
  // place in a pack; and by how much that place drifts.
  int sliceStep, classStep, sliceDrift, classDrift;

  // A row costs `noteBytes` of shared memory besides its logits.
  BoxTiling(const Stream& stream, const SigmoidFocal& op, int noteBytes, int mostBytes) {
    constexpr int kShortestRunBytes = 512;
    const int elementBytes = sizeOf(op.logits.dtype), packLength = kPackBytes / elementBytes;
    const bool hasGaps = op.logitGap + op.gradGap > 0;
    const int64_t rowBytes = op.classes * elementBytes + noteBytes + (hasGaps ? 2 * kPackBytes : 0);
    const int64_t budget = tileBytesFor(stream, op.rows * rowBytes, mostBytes);
    const int64_t fittingRows = std::min<int64_t>(budget / rowBytes, kMostRows);

    // A thread takes a row, so whole warps of rows waste none.
    const int64_t slices = std::max<int64_t>(fittingRows / op.inner, 1);
    outers = Cut(op.rows / op.inner, slices > 2 * kWarp ? slices - slices % kWarp : slices);
    // A run of pixels is a power of two of packs, one of which is spare if runs start at different places in a pack.
    const bool aligned = op.inner % packLength == 0 && isAligned(op.logits.data);
    const int runLength = powerOfTwoAtLeast(fittingRows / 2 + 1, kShortestRunBytes / elementBytes, INT32_MAX);
    pixels =
        Cut::evenly(op.inner, op.inner <= fittingRows ? op.inner : runLength - (aligned ? 0 : packLength), packLength);
    const int64_t logitBytes = std::max(budget - pixels.length * noteBytes, budget / 2);
    const int64_t fittingClasses =
        logitBytes / (pixels.length * elementBytes + (pixels.length < op.inner ? kPackBytes : 0));
    classes = Cut::evenly(op.classes, pixels.length <= fittingRows ? op.classes : fittingClasses,
                          op.inner == 1 ? packLength : 1);
    tiles = op.rows == 0 ? 0 : int64_t(outers.count.divisor) * pixels.count.divisor * classes.count.divisor;

    rowsPerPart = outers.length * op.inner;
    elementsPerPart = rowsPerPart * op.classes;
    runs = pixels.length < op.inner ? Runs::PerClass : hasGaps && outers.length > 1 ? Runs::PerRow : Runs::One;
    byPixels = Divider<int32_t>(pixels.length);
    bySlice = Divider<int32_t>(classes.length * pixels.length);
    rows = outers.length * pixels.length;
    const int runCount = runs == Runs::PerClass ? classes.length : runs == Runs::PerRow ? rows : 1;
    pitch = stagedPacks(rows * classes.length / runCount * elementBytes) - (runs == Runs::PerClass && aligned ? 1 : 0);
    byPitch = Divider<int32_t>(pitch);
    packs = runCount * pitch;
    const int64_t runStride = runs == Runs::PerClass ? op.inner : op.classes + op.logitGap;
    sliceStep = runs == Runs::PerRow ? pitch * packLength : bySlice.divisor;
    classStep = runs == Runs::PerClass ? pitch * packLength : pixels.length;
    sliceDrift = runs == Runs::PerRow ? int(runStride % packLength) : 0;
    classDrift = runs == Runs::PerClass ? int(runStride % packLength) : 0;
  }
};

template <class T>
struct BoxTile {
  using Element = T;
  using Tiling = BoxTiling;
  static constexpr int N = kPackLength<T>;

  const SigmoidFocal& op;
  const BoxTiling& tiling;
  int64_t firstOuter, firstRow;
  // Of the first element, in an array without gaps.
  int64_t firstIndex;
  int firstClass, classes, rows;
  int runs, length, pitch;
  // How many slots into its first pack the first run starts.
  int lead;

  WS_DEVICE BoxTile(const SigmoidFocal& op, const BoxTiling& tiling, int index) : op(op), tiling(tiling) {
    const auto [rest, classPart] = tiling.classes.count(index);
    const auto [outerPart, pixelPart] = tiling.pixels.count(rest);
    const unsigned outer = outerPart;
    const uint64_t firstPixel = uint64_t(unsigned(pixelPart)) * unsigned(tiling.pixels.length);
    firstClass = classPart * tiling.classes.length;
    firstOuter = uint64_t(outer) * unsigned(tiling.outers.length);
    firstRow = outer * tiling.rowsPerPart + firstPixel;
    firstIndex = outer * tiling.elementsPerPart + unsigned(firstClass) * uint64_t(op.inner) + firstPixel;
    classes = tiling.classes.lengthOf(classPart);
    rows = tiling.outers.lengthOf(outerPart) * tiling.pixels.lengthOf(pixelPart);
    runs = tiling.runs == Runs::PerClass ? classes : tiling.runs == Runs::PerRow ? rows : 1;
    length = tiling.runs == Runs::PerClass ? rows : tiling.runs == Runs::PerRow ? classes : rows * classes;
    lead = Window<N, int>(start(op.logits, op.logitGap), 0).lead;
    pitch = tiling.runs == Runs::One ? unsigned(lead + length + N - 1) / N : tiling.pitch;
  }

  // Where the tile starts in an array that has `gap` elements after each row, and how far apart its runs are there.
  WS_DEVICE T* start(Dense array, int64_t gap) const { return array.as<T>() + (firstIndex + firstOuter * gap); }
  WS_DEVICE int64_t runStride(int64_t gap) const { return tiling.runs == Runs::PerClass ? op.inner : op.classes + gap; }

  WS_DEVICE int leadOf(int run) const { return (lead + run * (tiling.sliceDrift + tiling.classDrift)) & (N - 1); }

  // In unsigned numbers, since it may be asked about any label.
  WS_DEVICE int slotOf(int row, int label) const {
    const auto [slice, pixel] = tiling.byPixels(row);
    const unsigned column = unsigned(label) - firstClass;
    return slice * tiling.sliceStep + column * tiling.classStep + pixel +
           ((lead + slice * tiling.sliceDrift + column * tiling.classDrift) & (N - 1));
  }
  WS_DEVICE bool holds(int /*row*/, int label) const { return unsigned(label) - firstClass < unsigned(classes); }
  WS_DEVICE ClassRange classesOf(int /*row*/) const { return {firstClass, firstClass + classes}; }
  WS_DEVICE bool hasLongRows() const { return op.inner == 1 ? classes >= kLongRow : rows < kWarp; }
  // The slots between a row's classes, or 0 if that varies.
  WS_DEVICE int evenClassStep() const { return tiling.classDrift == 0 ? tiling.classStep : 0; }

  // The row of the element that is `along` a run.
  WS_DEVICE int rowOf(int run, int along) const {
    return (tiling.runs == Runs::PerRow ? run : 0) + tiling.bySlice(along).quotient * tiling.pixels.length +
           tiling.byPixels(along).remainder;
  }

  WS_DEVICE void fillUnused(T value) const { fillMargins(*this, value); }
};

}  // namespace warpstep::cuda::sigmoid
