// How the softmax kernels cut logits such as [N, C, H, W] into tiles of pixels. A tile is a stretch of each plane of
// one image, or several small images whole.
#pragma once

#include "cuda/kernel/divider.cuh"
#include "cuda/losses/kernels.h"

namespace warpstep::cuda {

struct PixelTiling {
  bool wholeImages;
  // The pixels of a full tile.
  int width;
  int64_t tiles;
  Divider<int64_t> byTilesPerImage;

  PixelTiling(const SoftmaxFocal& op, int mostPixels)
      : wholeImages(op.inner <= mostPixels),
        width(mostPixels - (wholeImages ? mostPixels % int(op.inner) : 0)),
        byTilesPerImage(divideUp(op.inner, width)) {
    tiles = wholeImages ? divideUp(op.rows, width) : op.rows / op.inner * byTilesPerImage.divisor;
  }
};

// The largest power of two of pixels that is `fitting`, or fewer to spread a small problem over more blocks.
inline int widestTile(const Stream& stream, const SoftmaxFocal& op, int64_t fitting) {
  constexpr int kLeastStretchBytes = 64, kMostPixels = 2048;  // tuned on an H200
  const int64_t spreading = std::max<int64_t>(op.rows / (2 * stream.properties().multiprocessors), kWarp);
  return powerOfTwoAtLeast(std::min(fitting, spreading) / 2 + 1, kLeastStretchBytes / sizeOf(op.logits.dtype),
                           kMostPixels);
}

struct PixelTile {
  int64_t firstRow, firstLogit;
  int pixels;
  // Whole images are one stretch.
  int stretches, stretchLength;

  WS_DEVICE PixelTile(const SoftmaxFocal& op, const PixelTiling& tiling, int64_t index) {
    if (tiling.wholeImages) {
      firstRow = index * tiling.width, firstLogit = firstRow * op.classes;
      pixels = int(std::min<int64_t>(tiling.width, op.rows - firstRow));
      stretches = 1, stretchLength = pixels * int(op.classes);
    } else {
      const auto [image, place] = tiling.byTilesPerImage(index);
      const int64_t firstPixel = place * tiling.width;
      firstRow = image * op.inner + firstPixel, firstLogit = image * op.inner * op.classes + firstPixel;
      pixels = int(std::min<int64_t>(tiling.width, op.inner - firstPixel));
      stretches = int(op.classes), stretchLength = pixels;
    }
  }
};

// Where a pixel's first class is in a staged tile, whose classes are `pitch` apart.
WS_DEVICE int placeOfPixel(const SoftmaxFocal& op, const Divider<int>& pitch, int pixel) {
  // The quotient is the pixel's image within the tile.
  return pixel + pitch(pixel).quotient * pitch.divisor * (int(op.classes) - 1);
}

}  // namespace warpstep::cuda
