// Softmax and its gradient. Each reads its arrays once and writes one; each_row.cuh maps threads to rows.
#include "core/ops/normalization.h"
#include "cuda/rows/each_row.cuh"
#include "math/normalization.h"

namespace warpstep::cuda {
namespace {

template <class T>
struct SoftmaxBody {
  using Element = T;
  using W = Wide<T>;
  static constexpr int kInputs = 1, kLargestGroup = sizeof(T) == 8 ? 512 : 1024;
  static constexpr bool kWrites = true, kTakesInnerDim = true;
  bool logarithm;

  WS_DEVICE W padding() const { return -INFINITY; }

  template <class AnyRow>
  WS_DEVICE void operator()(const AnyRow& row, RowTask, T* out) const {
    // One pass finds the largest value and sums the powers, rescaling the sum whenever the largest grows. Starting
    // from a finite value keeps a run of masked logits from giving infinity minus infinity.
    W ownLargest = -fast::kLargest<W>, total = 0;
    row.forEach([&](const auto& chunk) {
      const W before = ownLargest;
#pragma unroll
      for (const W x : chunk.values[0]) ownLargest = fmax(ownLargest, x);
      W sum = 0;
#pragma unroll
      for (const W x : chunk.values[0]) sum += expFor<T>(x - ownLargest);
      total = total * expFor<T>(before - ownLargest) + sum;
    });
    const W largest = row.group().reduce(ownLargest, Maximum{});
    total = row.group().reduce(total * expFor<T>(ownLargest - largest));
    const W factor = logarithm ? log(total) : 1 / total;
    row.forEach([&](const auto& chunk) {
      W results[AnyRow::N];
#pragma unroll
      for (int i = 0; i < AnyRow::N; ++i) {
        const W shifted = chunk.values[0][i] - largest;
        results[i] = logarithm ? shifted - factor : expFor<T>(shifted) * factor;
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
  static constexpr int kInputs = 2, kLargestGroup = sizeof(T) == 8 ? 512 : 1024;
  static constexpr bool kWrites = true, kTakesInnerDim = true;
  bool logarithm;

  WS_DEVICE W padding() const { return 0; }

  template <class AnyRow>
  WS_DEVICE void operator()(const AnyRow& row, RowTask, T* out) const {
    W total = 0;
    row.forEach([&](const auto& chunk) {
#pragma unroll
      for (int i = 0; i < AnyRow::N; ++i)
        total += softmaxGradientTerm(logarithm, chunk.values[0][i], chunk.values[1][i]);
    });
    total = row.group().reduce(total);
    row.forEach([&](const auto& chunk) {
      W results[AnyRow::N];
#pragma unroll
      for (int i = 0; i < AnyRow::N; ++i)
        results[i] = softmaxGradient<T>(logarithm, chunk.values[0][i], chunk.values[1][i], total);
      row.store(out, chunk, results);
    });
  }
};

}  // namespace
}  // namespace warpstep::cuda

namespace warpstep {

void Softmax::runOnCuda(cuda::Stream& stream) const {
  dispatch(Floats{}, x.dtype, [&](auto tag) {
    using T = WS_TYPE(tag);
    cuda::forEachRow(stream, cuda::SoftmaxBody<T>{logarithm},
                     {{x.as<T>()}, out.as<T>(), outer, length, inner, outerStride});
  });
}

void SoftmaxBackward::runOnCuda(cuda::Stream& stream) const {
  dispatch(Floats{}, y.dtype, [&](auto tag) {
    using T = WS_TYPE(tag);
    cuda::forEachRow(stream, cuda::SoftmaxBackwardBody<T>{logarithm},
                     {{gradOutput.as<T>(), y.as<T>()}, out.as<T>(), outer, length, inner, outerStride});
  });
}

}  // namespace warpstep
