// Folding gathers four channels for each thread and stores them at once. Unfolding, which only gradients need, takes a
// thread for each element.
#include "core/ops/convolution.h"
#include "cuda/kernel/divider.cuh"
#include "cuda/kernel/pack.cuh"

namespace warpstep::cuda {
namespace {

constexpr int kChannelsPerThread = 4;
using By = Divider<int32_t>;

__global__ void __launch_bounds__(kBlock) foldImage(Fold op, By packs, By width, By height, int64_t count) {
  awaitEarlierKernels();
  const int64_t task = int64_t(blockIdx.x) * kBlock + threadIdx.x;
  if (task >= count) return;
  const int shift = op.block == 2;
  const auto [place, pack] = packs(int32_t(task));
  const auto [line, column] = width(place >> 2 * shift);
  const auto [n, row] = height(line);
  const int64_t from = op.imageOffset(n, (row << shift) + (place >> 1 & shift), (column << shift) + (place & shift));
  int16_t values[kChannelsPerThread];
#pragma unroll
  for (int j = 0; j < kChannelsPerThread; ++j) {
    const int channel = pack * kChannelsPerThread + j;
    const bool inside = from >= 0 && channel < op.image.shape[1];
    values[j] = inside ? op.image.as<int16_t>()[from + channel * op.image.strides[1]] : int16_t(0);
  }
  Pack<int16_t, kChannelsPerThread>::of(values).store(op.folded.as<int16_t>() + task * kChannelsPerThread);
}

__global__ void __launch_bounds__(kBlock) unfoldImage(Fold op, By channels, By width, By height, int64_t count) {
  awaitEarlierKernels();
  const int64_t task = int64_t(blockIdx.x) * kBlock + threadIdx.x;
  if (task >= count) return;
  const auto [pixel, channel] = channels(int32_t(task));
  const auto [line, column] = width(pixel);
  const auto [n, row] = height(line);
  op.unfold(n, channel, row, column);
}

}  // namespace
}  // namespace warpstep::cuda

void warpstep::Fold::runOnCuda(cuda::Stream& stream) const {
  using namespace cuda;
  if (inverse) {
    const int64_t count = image.shape[0] * image.shape[1] * image.shape[2] * image.shape[3];
    return launch(stream, unfoldImage, {divideUp(count, kBlock)}, *this, By(image.shape[1]), By(image.shape[3]),
                  By(image.shape[2]), count);
  }
  require(channels % kChannelsPerThread == 0, "expected a multiple of 4 channels");
  const int64_t count = foldedSize() / kChannelsPerThread;
  launch(stream, foldImage, {divideUp(count, kBlock)}, *this, By(channels / kChannelsPerThread), By(width), By(height),
         count);
}
