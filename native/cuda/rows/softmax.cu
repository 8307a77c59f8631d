// Softmax and its gradient. Each reads its arrays once and writes one; the headers below map threads to rows.
#include "core/ops/normalization.h"
#include "cuda/rows/column_rows.cuh"
#include "cuda/rows/each_row.cuh"
#include "cuda/rows/long_rows.cuh"
#include "math/normalization.h"

namespace warpstep::cuda {
namespace {

template <class T>
struct SoftmaxBody {
  using Element = T;
  using W = Wide<T>;
  static constexpr int kInputs = 1, kLargestGroup = sizeof(T) == 8 ? 384 : 1024;
  static constexpr bool kWrites = true;
  bool logarithm;

  struct Partial {
    W largest, total;

    WS_DEVICE Partial operator+(Partial other) const {
      const Partial high = largest < other.largest ? other : *this, low = largest < other.largest ? *this : other;
      return {high.largest, high.total + low.total * expFor<T>(low.largest - high.largest)};
    }
  };

  WS_DEVICE W padding() const { return -INFINITY; }

  template <class AnyRow>
  WS_DEVICE void operator()(const AnyRow& row, RowTask task, T* out) const {
    const RowGroup group = row.group();
    // What is not cached gets one pass, which rescales its sum of powers whenever the largest value grows. Starting
    // from a finite value keeps a run of masked logits from giving infinity minus infinity.
    W largest = -fast::kLargest<W>, total = 0;
    const auto findLargest = [&](const auto& chunk) {
#pragma unroll
      for (const W x : chunk.values[0]) largest = fmax(largest, x);
    };
    row.forEachUncached([&](const auto& chunk) {
      const W before = largest;
      findLargest(chunk);
      W sum = 0;
#pragma unroll
      for (const W x : chunk.values[0]) sum += expFor<T>(x - largest);
      total = total * expFor<T>(before - largest) + sum;
    });
    const W uncachedLargest = largest;
    row.forEachCached(findLargest);
    largest = group.reduce(largest, Maximum{}, largest);
    if (total != 0) total *= expFor<T>(uncachedLargest - largest);

    // A cached element's power is worked out once, and takes its place.
    W terms[AnyRow::kSlots][AnyRow::kLongestChunk];
    row.forEachCached([&](const auto& chunk) {
      W sum = 0;
#pragma unroll
      for (int i = 0; i < kLengthOf<decltype(chunk)>; ++i) {
        const W shifted = chunk.values[0][i] - largest, power = expFor<T>(shifted);
        terms[chunk.slot][i] = logarithm ? shifted : power;
        sum += power;
      }
      total += sum;
    });
    total = group.reduce(total);

    // So far everything is relative to this block's largest value.
    W shift = 0, rescaling = 1;
    if (task.blocks > 1) {
      const Partial overall = reduceCluster(Partial{largest, total}, task.blocks);
      total = overall.total, shift = largest - overall.largest, rescaling = expFor<T>(shift);
    }
    W scale = 1, offset = 0;
    if (logarithm)
      offset = shift - log(total);
    else
      scale = 1 / total * rescaling;
    row.forEach([&](const auto& chunk) {
      constexpr int N = kLengthOf<decltype(chunk)>;
      W results[N];
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const W shifted = chunk.values[0][i] - largest;
        const W term = chunk.isCached ? terms[chunk.slot][i] : logarithm ? shifted : expFor<T>(shifted);
        results[i] = term * scale + offset;
      }
      row.store(out, chunk, results);
    });
  }
};

// Input 0 is the gradient of the result, and input 1 the result.
template <class T>
struct SoftmaxBackwardBody {
  using Element = T;
  using W = Wide<T>;
  static constexpr int kInputs = 2, kLargestGroup = sizeof(T) == 8 ? 384 : 1024;
  static constexpr bool kWrites = true;
  bool logarithm;

  WS_DEVICE W padding() const { return 0; }

  template <class AnyRow>
  WS_DEVICE void operator()(const AnyRow& row, RowTask task, T* out) const {
    W total = 0;
    row.forEach([&](const auto& chunk) {
#pragma unroll
      for (int i = 0; i < kLengthOf<decltype(chunk)>; ++i)
        total += softmaxGradientTerm(logarithm, chunk.values[0][i], chunk.values[1][i]);
    });
    total = reduceCluster(row.group().reduce(total), task.blocks);
    row.forEach([&](const auto& chunk) {
      constexpr int N = kLengthOf<decltype(chunk)>;
      W results[N];
#pragma unroll
      for (int i = 0; i < N; ++i)
        results[i] = softmaxGradient<T>(logarithm, chunk.values[0][i], chunk.values[1][i], total);
      row.store(out, chunk, results);
    });
  }
};

template <class Body>
void launchSoftmax(Stream& stream, const Body& body, const RowsOf<Body>& rows) {
  if (rows.inner > 1) return forEachColumn(stream, body, rows);
  if (!tryLongRows(stream, body, rows)) forEachRow(stream, body, rows);
}

}  // namespace
}  // namespace warpstep::cuda

namespace warpstep {

void Softmax::runOnCuda(cuda::Stream& stream) const {
  dispatch(Floats{}, x.dtype, [&](auto tag) {
    using T = WS_TYPE(tag);
    cuda::launchSoftmax(stream, cuda::SoftmaxBody<T>{logarithm},
                        {{x.as<T>()}, {outerStride}, out.as<T>(), outer, length, inner});
  });
}

void SoftmaxBackward::runOnCuda(cuda::Stream& stream) const {
  dispatch(Floats{}, y.dtype, [&](auto tag) {
    using T = WS_TYPE(tag);
    cuda::launchSoftmax(
        stream, cuda::SoftmaxBackwardBody<T>{logarithm},
        {{gradOutput.as<T>(), y.as<T>()}, {outerStride, length * inner}, out.as<T>(), outer, length, inner});
  });
}

}  // namespace warpstep
