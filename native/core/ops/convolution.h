#pragma once

#include "core/ops/op.h"
#include "math/windows.h"

namespace warpstep {

// Which of the three tensors is written from the other two.
WS_NAMED_ENUM(ConvolutionPass, Forward, InputGradient, WeightGradient)

// x is [batch, inChannels, rows.input, columns.input], y is [batch, outChannels, rows.output, columns.output], and the
// weight is [outChannels, inChannels / groups, rows.size, columns.size]. No extent is 0.
struct ConvolutionShape {
  int64_t batch, inChannels, outChannels, groups;
  SlidingWindow rows, columns;
  // Of all three tensors, which are dense. The CPU takes only channels-last.
  bool channelsLast;
};

// All tensors have one dtype, and start at a multiple of 16 bytes.
struct Convolution : ConvolutionShape {
  ConvolutionPass pass;
  Dense x, weight, y;
  // Forward only. The bias is optional.
  Dense bias;
  bool relu;

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

// Rewrites an image as a dense channels-last one that tensor cores can read: with its channels padded with zeros, and
// with `block` × `block` pixels as one pixel (space-to-depth). With `inverse`, `image` is read back out of `folded`.
struct Fold {
  Strided image;  // [N, C, H, W]
  Dense folded;   // [batch, height, width, block, block, channels]
  int64_t batch, height, width, block, channels;
  // Zeros before the image's first row and column.
  int64_t top, left;
  bool inverse;

  int64_t foldedSize() const { return batch * height * width * block * block * channels; }

  // Where a pixel of the padded image starts in `image`, or -1 in the padding.
  WS_INLINE int64_t imageOffset(int64_t n, int64_t paddedRow, int64_t paddedColumn) const {
    const int64_t row = paddedRow - top, column = paddedColumn - left;
    const bool inside =
        n < image.shape[0] && row >= 0 && row < image.shape[2] && column >= 0 && column < image.shape[3];
    return inside ? n * image.strides[0] + row * image.strides[2] + column * image.strides[3] : -1;
  }

  // Moves one element of `image` back. One that no window reached, and so was not folded, becomes 0.
  WS_INLINE void unfold(int64_t n, int64_t channel, int64_t row, int64_t column) const {
    const int shift = block == 2;
    const int64_t y = row + top, x = column + left;
    const int64_t pixel = (n * height + (y >> shift)) * width + (x >> shift);
    const int64_t index = ((pixel * block + (y & shift)) * block + (x & shift)) * channels + channel;
    image.as<uint16_t>()[imageOffset(n, y, x) + channel * image.strides[1]] =
        y >> shift < height && x >> shift < width ? folded.as<uint16_t>()[index] : uint16_t(0);
  }

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

namespace cuda {
// Each loads cuDNN.
int cudnnVersion();
// Whether cuDNN can apply the op's bias and ReLU in the convolution's own kernel.
bool canFuse(Stream& stream, const Convolution& op);
}  // namespace cuda

}  // namespace warpstep
