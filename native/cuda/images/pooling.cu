// A thread has one pack of channels of one pixel that is written. Going backward it gathers from the windows that hold
// its pixel, so nothing is added by atomics. Overlapping windows are read again from L1 and L2.
#include "core/ops/pooling.h"
#include "cuda/kernel/divider.cuh"
#include "cuda/kernel/pack.cuh"

namespace warpstep::cuda {
namespace {

// Of the image that is written.
struct Pixels {
  Divider<int32_t> packs, columns, rows, columnStride, rowStride;
  int32_t count;
};

template <class T, class Winner, int N>
WS_DEVICE void pool(const MaxPool& op, int64_t image, int32_t row, int32_t column, int64_t channel, int64_t index) {
  const T* from = op.input.as<T>() + image * op.rows.input * op.columns.input * op.inner + channel;
  Wide<T> best[N];
  int32_t taps[N];
  const int32_t firstTap = max(-op.rows.at(row, 0), 0) * op.columns.size + max(-op.columns.at(column, 0), 0);
#pragma unroll
  for (int j = 0; j < N; ++j) best[j] = -INFINITY, taps[j] = firstTap;
  op.forEachTap(row, column, [&](int64_t pixel, int32_t tap) {
    const auto pack = Pack<T, N>::load(from + pixel * op.inner);
#pragma unroll
    for (int j = 0; j < N; ++j) {
      const auto value = convert<Wide<T>>(pack[j]);
      if (MaxPool::beats(value, best[j])) best[j] = value, taps[j] = tap;
    }
  });
  Pack<T, N>::of(best).store(op.output.as<T>() + index);
  if (op.winners) Pack<Winner, N>::of(taps).store(op.winners.as<Winner>() + index);
}

template <class T, class Winner, int N>
WS_DEVICE void unpool(const MaxPool& op, const Pixels& pixels, int64_t image, int32_t row, int32_t column,
                      int64_t channel, int64_t index) {
  const int64_t start = image * op.rows.output * op.columns.output * op.inner + channel;
  Wide<T> sums[N] = {};
  op.forEachWindow(row, column, pixels.rowStride(row + op.rows.padding).quotient,
                   pixels.columnStride(column + op.columns.padding).quotient, [&](int64_t pixel, int32_t tap) {
                     const auto gradients = Pack<T, N>::load(op.output.as<T>() + start + pixel * op.inner);
                     const auto winners = Pack<Winner, N>::load(op.winners.as<Winner>() + start + pixel * op.inner);
#pragma unroll
                     for (int j = 0; j < N; ++j) {
                       if (winners[j] == tap) sums[j] += convert<Wide<T>>(gradients[j]);
                     }
                   });
  Pack<T, N>::of(sums).store(op.input.as<T>() + index);
}

template <class T, class Winner, int N, bool Backward>
__global__ void __launch_bounds__(kBlock) maxPool(MaxPool op, Pixels pixels, int64_t firstImage) {
  awaitEarlierKernels();
  const int32_t task = blockIdx.x * kBlock + threadIdx.x;
  if (task >= pixels.count) return;
  const auto [pixel, pack] = pixels.packs(task);
  const auto [line, column] = pixels.columns(pixel);
  const auto [image, row] = pixels.rows(line);
  const int64_t index = firstImage * pixels.rows.divisor * pixels.columns.divisor * op.inner + int64_t(task) * N;
  if constexpr (Backward)
    unpool<T, Winner, N>(op, pixels, firstImage + image, row, column, pack * N, index);
  else
    pool<T, Winner, N>(op, firstImage + image, row, column, pack * N, index);
}

template <class T, class Winner, int N>
void launchPooling(Stream& stream, const MaxPool& op) {
  const int64_t rows = op.backward ? op.rows.input : op.rows.output;
  const int64_t columns = op.backward ? op.columns.input : op.columns.output;
  const int64_t perImage = rows * columns * (op.inner / N), imagesAtOnce = (INT32_MAX - kBlock) / perImage;
  require(imagesAtOnce > 0, "the image is too large for one launch");
  using By = Divider<int32_t>;
  for (int64_t first = 0; first < op.outer; first += imagesAtOnce) {
    const Pixels pixels{By(op.inner / N),   By(columns),
                        By(rows),           By(op.columns.stride),
                        By(op.rows.stride), int32_t(std::min(imagesAtOnce, op.outer - first) * perImage)};
    launch(stream, op.backward ? maxPool<T, Winner, N, true> : maxPool<T, Winner, N, false>,
           {divideUp(pixels.count, kBlock)}, op, pixels, first);
  }
}

}  // namespace
}  // namespace warpstep::cuda

void warpstep::MaxPool::runOnCuda(cuda::Stream& stream) const {
  using namespace cuda;
  dispatch(Floats{}, input.dtype, [&](auto tag) {
    using T = WS_TYPE(tag);
    constexpr int N = kPackLength<T>;
    if (winners && winners.dtype == DType::Int32) return launchPooling<T, int32_t, 1>(stream, *this);
    if (inner % N == 0 && isAligned(input.data) && isAligned(output.data) && isAligned(winners.data))
      return launchPooling<T, uint8_t, N>(stream, *this);
    launchPooling<T, uint8_t, 1>(stream, *this);
  });
}
