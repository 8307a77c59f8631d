// A thread has one pack of channels of one pixel that is written. Going backward it gathers from the windows that hold
// its pixel, so nothing is added by atomics. Overlapping windows are read again from L1 and L2.
#include "cuda/images/pooling.cuh"
#include "cuda/kernel/divider.cuh"

namespace warpstep::cuda {
namespace {

bool hasSide(const MaxPool& op, int side) {
  const auto matches = [&](const SlidingWindow& window) {
    return window.size == side && window.stride == kPoolStride && window.padding == side - kPoolStride;
  };
  return matches(op.rows) && matches(op.columns) && int64_t(op.rows.input) * op.columns.input * op.inner <= INT32_MAX;
}

// Of the image that the threads map to.
struct Pixels {
  Divider<int32_t> packs, columns, rows, columnStride, rowStride;
  int32_t count;
};

// An unrolled window, whose pixels come from load(y, x). All loads are in flight at once. A tap in the padding repeats
// the nearest one inside, which changes nothing.
template <class T, int N, int Side, class Load>
WS_DEVICE Leaders<T, N> poolWindow(const MaxPool& op, int32_t row, int32_t column, Load load) {
  constexpr int kPadding = Side - kPoolStride;
  const int32_t top = row * kPoolStride - kPadding, left = column * kPoolStride - kPadding;
  // Only the first and the last tap of a padded window can be outside.
  const auto inside = [](int32_t start, int tap, int32_t extent) {
    if (kPadding > 0 && tap == 0) return max(start, 0);
    return kPadding > 0 && tap == Side - 1 ? min(start + tap, extent - 1) : start + tap;
  };
  Pack<T, N> packs[Side * Side];
  int32_t taps[Side * Side];
#pragma unroll
  for (int i = 0; i < Side * Side; ++i) {
    const int32_t y = inside(top, i / Side, op.rows.input), x = inside(left, i % Side, op.columns.input);
    packs[i] = load(y, x);
    taps[i] = (y - top) * Side + x - left;
  }
  Leaders<T, N> leaders(packs[0], taps[0]);
#pragma unroll
  for (int i = 1; i < Side * Side; ++i) leaders.offer({packs[i], taps[i]});
  return leaders;
}

template <class T, class Winner, int N, int Side>
WS_DEVICE void pool(const MaxPool& op, int64_t image, int32_t row, int32_t column, int64_t channel, int64_t index) {
  const T* from = op.input.as<T>() + image * op.rows.input * op.columns.input * op.inner + channel;
  const auto leaders = [&] {
    if constexpr (Side > 0) {
      return poolWindow<T, N, Side>(op, row, column, [&](int32_t y, int32_t x) {
        return Pack<T, N>::load(from + (y * op.columns.input + x) * int32_t(op.inner));
      });
    } else {
      float lowest[N];
#pragma unroll
      for (float& each : lowest) each = -INFINITY;
      const int32_t firstTap = max(-op.rows.at(row, 0), 0) * op.columns.size + max(-op.columns.at(column, 0), 0);
      Leaders<T, N> soFar(Pack<T, N>::of(lowest), firstTap);
      op.forEachTap(row, column,
                    [&](int64_t pixel, int32_t tap) { soFar.offer({Pack<T, N>::load(from + pixel * op.inner), tap}); });
      return soFar;
    }
  }();
  leaders.values().store(op.output.as<T>() + index);
  if (!op.winners) return;
  int32_t taps[N];
#pragma unroll
  for (int j = 0; j < N; ++j) taps[j] = leaders.taps[j];
  Pack<Winner, N>::of(taps).store(op.winners.as<Winner>() + index);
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

// With an unrolled window, a thread has a square of 2 × 2 input pixels.
template <class T, int N, int Side>
WS_DEVICE void unpoolUnrolled(const MaxPool& op, int64_t image, int32_t row, int32_t column, int64_t channel) {
  const int64_t window = ((image * op.rows.output + row) * op.columns.output + column) * op.inner + channel;
  const int64_t corner =
      ((image * op.rows.input + row * kPoolStride) * op.columns.input + column * kPoolStride) * op.inner + channel;
  const auto load = [&](int down, int across, bool exists) {
    const int64_t at = window + (down * op.columns.output + across) * op.inner;
    return Pooled<Pack<T, N>, Pack<uint8_t, N>>{Pack<T, N>::load(op.output.as<T>() + at, exists ? N : 0),
                                                Pack<uint8_t, N>::load(op.winners.as<uint8_t>() + at, exists ? N : 0)};
  };
  unpoolSquare<T, N, Side>(op, row, column, load, [&](int down, int across, const Wide<T>(&sums)[N]) {
    Pack<T, N>::of(sums).store(op.input.as<T>() + corner + (down * op.columns.input + across) * op.inner);
  });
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
    unpoolUnrolled<T, N, Side>(op, firstImage + image, row, column, pack * N);
  else if constexpr (Backward)
    unpool<T, Winner, N>(op, pixels, firstImage + image, row, column, pack * N, index);
  else
    pool<T, Winner, N, Side>(op, firstImage + image, row, column, pack * N, index);
}

template <class T, class Winner, int N, int Side = 0>
void launchPooling(Stream& stream, const MaxPool& op) {
  const auto threadsAlong = [&](const SlidingWindow& window) -> int64_t {
    return op.backward ? divideUp(int64_t(window.input), Side > 0 ? kPoolStride : 1) : window.output;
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
      if (kSide > 0 && inner == 1 && poolPlanes(stream, *this, kSide)) return;
      packed ? launchPooling<T, uint8_t, N, kSide>(stream, *this) : launchPooling<T, uint8_t, 1, kSide>(stream, *this);
    };
    if (hasSide(*this, 2)) return launchWithSide(std::integral_constant<int, 2>{});
    if (hasSide(*this, 3)) return launchWithSide(std::integral_constant<int, 3>{});
    launchWithSide(std::integral_constant<int, 0>{});
  });
}
