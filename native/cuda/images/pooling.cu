// A thread has one pack of channels of one pixel that is written. Going backward it gathers from the windows that hold
// its pixel, so nothing is added by atomics. Overlapping windows are read again from L1 and L2.
#include "core/ops/pooling.h"
#include "cuda/kernel/divider.cuh"
#include "cuda/kernel/pack.cuh"

namespace warpstep::cuda {
namespace {

// ResNet's window, 3 × 3 with a stride of 2 and a padding of 1, has its loops unrolled.
constexpr int kSide = 3, kStride = 2;

bool isUnrolled(const SlidingWindow& window) {
  return window.size == kSide && window.stride == kStride && window.padding == 1;
}

// Of the image that the threads map to.
struct Pixels {
  Divider<int32_t> packs, columns, rows, columnStride, rowStride;
  int32_t count;
};

template <class T, class Winner, int N, bool Unrolled>
WS_DEVICE void pool(const MaxPool& op, int64_t image, int32_t row, int32_t column, int64_t channel, int64_t index) {
  const T* from = op.input.as<T>() + image * op.rows.input * op.columns.input * op.inner + channel;
  Wide<T> best[N];
  int32_t taps[N];
  const int32_t firstTap = max(-op.rows.at(row, 0), 0) * op.columns.size + max(-op.columns.at(column, 0), 0);
#pragma unroll
  for (int j = 0; j < N; ++j) best[j] = -INFINITY, taps[j] = firstTap;
  const auto compare = [&](const Pack<T, N>& pack, int32_t tap) {
#pragma unroll
    for (int j = 0; j < N; ++j) {
      const auto value = convert<Wide<T>>(pack[j]);
      if (MaxPool::beats(value, best[j])) best[j] = value, taps[j] = tap;
    }
  };
  if constexpr (Unrolled) {
    // All loads are in flight at once. A tap in the padding repeats the nearest one inside, which changes nothing.
    const int32_t top = op.rows.at(row, 0), left = op.columns.at(column, 0);
    Pack<T, N> packs[kSide * kSide];
    int32_t places[kSide * kSide];
#pragma unroll
    for (int i = 0; i < kSide * kSide; ++i) {
      const int32_t y = min(max(top + i / kSide, 0), op.rows.input - 1),
                    x = min(max(left + i % kSide, 0), op.columns.input - 1);
      packs[i] = Pack<T, N>::load(from + (y * op.columns.input + x) * int32_t(op.inner));
      places[i] = (y - top) * kSide + x - left;
    }
#pragma unroll
    for (int i = 0; i < kSide * kSide; ++i) compare(packs[i], places[i]);
  } else {
    op.forEachTap(row, column,
                  [&](int64_t pixel, int32_t tap) { compare(Pack<T, N>::load(from + pixel * op.inner), tap); });
  }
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

// The unrolled window's gradient. A thread has the 2 × 2 input pixels from the centre of one window on, which lie in
// that window and the three after it.
template <class T, class Winner, int N>
WS_DEVICE void unpoolSquare(const MaxPool& op, int64_t image, int32_t row, int32_t column, int64_t channel,
                            int64_t index) {
  Pack<T, N> gradients[2][2];
  Pack<Winner, N> winners[2][2];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const bool exists = row + i / 2 < op.rows.output && column + i % 2 < op.columns.output;
    const int64_t at = index + (i / 2 * op.columns.output + i % 2) * op.inner;
    gradients[i / 2][i % 2] = Pack<T, N>::load(op.output.as<T>() + at, exists ? N : 0);
    winners[i / 2][i % 2] = Pack<Winner, N>::load(op.winners.as<Winner>() + at, exists ? N : 0);
  }
#pragma unroll
  for (int pixel = 0; pixel < 4; ++pixel) {
    const int down = pixel / 2, across = pixel % 2;
    Wide<T> sums[N] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int tapRow = down + 1 - i / 2 * kStride, tapColumn = across + 1 - i % 2 * kStride;
#pragma unroll
      for (int j = 0; j < N; ++j) {
        if (tapRow >= 0 && tapColumn >= 0 && winners[i / 2][i % 2][j] == tapRow * kSide + tapColumn)
          sums[j] += convert<Wide<T>>(gradients[i / 2][i % 2][j]);
      }
    }
    const int32_t y = row * kStride + down, x = column * kStride + across;
    const int64_t at = ((image * op.rows.input + y) * op.columns.input + x) * op.inner + channel;
    Pack<T, N>::of(sums).store(op.input.as<T>() + at, y < op.rows.input && x < op.columns.input ? N : 0);
  }
}

template <class T, class Winner, int N, bool Backward, bool Unrolled>
__global__ void __launch_bounds__(kBlock) maxPool(MaxPool op, Pixels pixels, int64_t firstImage) {
  awaitEarlierKernels();
  const int32_t task = blockIdx.x * kBlock + threadIdx.x;
  if (task >= pixels.count) return;
  const auto [pixel, pack] = pixels.packs(task);
  const auto [line, column] = pixels.columns(pixel);
  const auto [image, row] = pixels.rows(line);
  const int64_t index = firstImage * pixels.rows.divisor * pixels.columns.divisor * op.inner + int64_t(task) * N;
  if constexpr (Backward && Unrolled)
    unpoolSquare<T, Winner, N>(op, firstImage + image, row, column, pack * N, index);
  else if constexpr (Backward)
    unpool<T, Winner, N>(op, pixels, firstImage + image, row, column, pack * N, index);
  else
    pool<T, Winner, N, Unrolled>(op, firstImage + image, row, column, pack * N, index);
}

template <class T, class Winner, int N, bool Unrolled = false>
void launchPooling(Stream& stream, const MaxPool& op) {
  const int64_t rows = op.backward && !Unrolled ? op.rows.input : op.rows.output;
  const int64_t columns = op.backward && !Unrolled ? op.columns.input : op.columns.output;
  const int64_t perImage = rows * columns * (op.inner / N), imagesAtOnce = (INT32_MAX - kBlock) / perImage;
  require(imagesAtOnce > 0, "the image is too large for one launch");
  using By = Divider<int32_t>;
  for (int64_t first = 0; first < op.outer; first += imagesAtOnce) {
    const Pixels pixels{By(op.inner / N),   By(columns),
                        By(rows),           By(op.columns.stride),
                        By(op.rows.stride), int32_t(std::min(imagesAtOnce, op.outer - first) * perImage)};
    launch(stream, op.backward ? maxPool<T, Winner, N, true, Unrolled> : maxPool<T, Winner, N, false, Unrolled>,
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
    const bool packed = inner % N == 0 && isAligned(input.data) && isAligned(output.data) && isAligned(winners.data);
    if (isUnrolled(rows) && isUnrolled(columns) && int64_t(rows.input) * columns.input * inner <= INT32_MAX)
      return packed ? launchPooling<T, uint8_t, N, true>(stream, *this)
                    : launchPooling<T, uint8_t, 1, true>(stream, *this);
    packed ? launchPooling<T, uint8_t, N>(stream, *this) : launchPooling<T, uint8_t, 1>(stream, *this);
  });
}
