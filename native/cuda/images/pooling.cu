// A thread has one pack of channels of one pixel that is written. Going backward it gathers from the windows that hold
// its pixel, so nothing is added by atomics. Overlapping windows are read again from L1 and L2.
#include "core/ops/pooling.h"
#include "cuda/kernel/divider.cuh"
#include "cuda/kernel/pack.cuh"

namespace warpstep::cuda {
namespace {

// The usual windows have their loops unrolled: with a stride of 2, VGG's of side 2, and ResNet's of side 3 and
// padding 1. A Side of 0 stands for any other.
constexpr int kStride = 2;

bool hasSide(const MaxPool& op, int side) {
  const auto matches = [&](const SlidingWindow& window) {
    return window.size == side && window.stride == kStride && window.padding == side - kStride;
  };
  return matches(op.rows) && matches(op.columns) && int64_t(op.rows.input) * op.columns.input * op.inner <= INT32_MAX;
}

// Of the image that the threads map to.
struct Pixels {
  Divider<int32_t> packs, columns, rows, columnStride, rowStride;
  int32_t count;
};

template <class T, class Winner, int N, int Side>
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
  if constexpr (Side > 0) {
    // All loads are in flight at once. A tap in the padding repeats the nearest one inside, which changes nothing.
    const int32_t top = op.rows.at(row, 0), left = op.columns.at(column, 0);
    Pack<T, N> packs[Side * Side];
    int32_t places[Side * Side];
#pragma unroll
    for (int i = 0; i < Side * Side; ++i) {
      const int32_t y = min(max(top + i / Side, 0), op.rows.input - 1),
                    x = min(max(left + i % Side, 0), op.columns.input - 1);
      packs[i] = Pack<T, N>::load(from + (y * op.columns.input + x) * int32_t(op.inner));
      places[i] = (y - top) * Side + x - left;
    }
#pragma unroll
    for (int i = 0; i < Side * Side; ++i) compare(packs[i], places[i]);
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

// An unrolled window's gradient. A thread has a square of 2 × 2 input pixels, which lie in the window of the same
// number and, if windows overlap, the three after it.
template <class T, class Winner, int N, int Side>
WS_DEVICE void unpoolSquare(const MaxPool& op, int64_t image, int32_t row, int32_t column, int64_t channel) {
  constexpr int kPadding = Side - kStride, kWindows = (Side - 1) * (Side - 1);
  const int64_t index = ((image * op.rows.output + row) * op.columns.output + column) * op.inner + channel;
  Pack<T, N> gradients[kWindows];
  Pack<Winner, N> winners[kWindows];
#pragma unroll
  for (int i = 0; i < kWindows; ++i) {
    const bool exists = row + i / 2 < op.rows.output && column + i % 2 < op.columns.output;
    const int64_t at = index + (i / 2 * op.columns.output + i % 2) * op.inner;
    gradients[i] = Pack<T, N>::load(op.output.as<T>() + at, exists ? N : 0);
    winners[i] = Pack<Winner, N>::load(op.winners.as<Winner>() + at, exists ? N : 0);
  }
#pragma unroll
  for (int pixel = 0; pixel < 4; ++pixel) {
    const int down = pixel / 2, across = pixel % 2;
    Wide<T> sums[N] = {};
#pragma unroll
    for (int i = 0; i < kWindows; ++i) {
      const int tapRow = down + kPadding - i / 2 * kStride, tapColumn = across + kPadding - i % 2 * kStride;
#pragma unroll
      for (int j = 0; j < N; ++j) {
        if (tapRow >= 0 && tapColumn >= 0 && winners[i][j] == tapRow * Side + tapColumn)
          sums[j] += convert<Wide<T>>(gradients[i][j]);
      }
    }
    const int32_t y = row * kStride + down, x = column * kStride + across;
    const int64_t at = ((image * op.rows.input + y) * op.columns.input + x) * op.inner + channel;
    Pack<T, N>::of(sums).store(op.input.as<T>() + at, y < op.rows.input && x < op.columns.input ? N : 0);
  }
}

template <class T, class Winner, int N, bool Backward, int Side>
__global__ void __launch_bounds__(kBlock) maxPool(MaxPool op, Pixels pixels, int64_t firstImage) {
  awaitEarlierKernels();
  const int32_t task = blockIdx.x * kBlock + threadIdx.x;
  if (task >= pixels.count) return;
  const auto [pixel, pack] = pixels.packs(task);
  const auto [line, column] = pixels.columns(pixel);
  const auto [image, row] = pixels.rows(line);
  const int64_t index = firstImage * pixels.rows.divisor * pixels.columns.divisor * op.inner + int64_t(task) * N;
  if constexpr (Backward && Side > 0)
    unpoolSquare<T, Winner, N, Side>(op, firstImage + image, row, column, pack * N);
  else if constexpr (Backward)
    unpool<T, Winner, N>(op, pixels, firstImage + image, row, column, pack * N, index);
  else
    pool<T, Winner, N, Side>(op, firstImage + image, row, column, pack * N, index);
}

template <class T, class Winner, int N, int Side = 0>
void launchPooling(Stream& stream, const MaxPool& op) {
  const auto threadsAlong = [&](const SlidingWindow& window) -> int64_t {
    return op.backward ? divideUp(int64_t(window.input), Side > 0 ? kStride : 1) : window.output;
  };
  const int64_t rows = threadsAlong(op.rows), columns = threadsAlong(op.columns);
  const int64_t perImage = rows * columns * (op.inner / N), imagesAtOnce = (INT32_MAX - kBlock) / perImage;
  require(imagesAtOnce > 0, "the image is too large for one launch");
  using By = Divider<int32_t>;
  for (int64_t first = 0; first < op.outer; first += imagesAtOnce) {
    const Pixels pixels{By(op.inner / N),   By(columns),
                        By(rows),           By(op.columns.stride),
                        By(op.rows.stride), int32_t(std::min(imagesAtOnce, op.outer - first) * perImage)};
    launch(stream, op.backward ? maxPool<T, Winner, N, true, Side> : maxPool<T, Winner, N, false, Side>,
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
    const auto launchWithSide = [&](auto side) {
      constexpr int kSide = decltype(side)::value;
      packed ? launchPooling<T, uint8_t, N, kSide>(stream, *this) : launchPooling<T, uint8_t, 1, kSide>(stream, *this);
    };
    if (hasSide(*this, 2)) return launchWithSide(std::integral_constant<int, 2>{});
    if (hasSide(*this, 3)) return launchWithSide(std::integral_constant<int, 3>{});
    launchWithSide(std::integral_constant<int, 0>{});
  });
}
