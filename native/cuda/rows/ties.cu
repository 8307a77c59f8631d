// The gradient of max and min for short rows, which count their ties here, between their one read and their one write.
// each_row.cuh maps threads to rows.
#include "cuda/rows/each_row.cuh"
#include "cuda/rows/spread.h"
#include "math/fast.h"

namespace warpstep::cuda {
namespace {

template <class T>
struct TiesBody {
  using Element = T;
  static constexpr int kInputs = 1, kLargestGroup = kBlock, kRowsPerSector = 32 / sizeof(T);
  static constexpr bool kWrites = true;
  const T *picked, *grad;

  WS_DEVICE float padding() const { return 0; }

  template <class AnyRow>
  WS_DEVICE void operator()(const AnyRow& row, RowTask task, T* out) const {
    const int64_t index = task.exists ? task.index : 0;
    const float result = convert<float>(picked[index]), whole = convert<float>(grad[index]);
    float count = 0;
    row.forEach([&](const auto& chunk) {
      constexpr int N = kLengthOf<decltype(chunk)>;
      float marks[N];
#pragma unroll
      for (int i = 0; i < N; ++i) marks[i] = isTie(chunk.values[0][i], result);
      row.zeroOutside(chunk, marks);
#pragma unroll
      for (const float mark : marks) count += mark;
    });
    const float share = whole * fast::reciprocal(row.group().reduce(count));
    row.forEach([&](const auto& chunk) {
      constexpr int N = kLengthOf<decltype(chunk)>;
      float shares[N];
#pragma unroll
      for (int i = 0; i < N; ++i) shares[i] = isTie(chunk.values[0][i], result) ? share : 0;
      row.store(out, chunk, shares);
    });
  }

  WS_DEVICE void prefetch(int64_t index) const {
    prefetchToL1(picked + index);
    prefetchToL1(grad + index);
  }
};

}  // namespace

void countTiesAndShare(Stream& stream, const ExtremeBackward& op) {
  dispatch(ExtremeBackward::Recounted{}, op.x.dtype, [&](auto tag) {
    using T = WS_TYPE(tag);
    forEachRow(stream, TiesBody<T>{op.picked.as<T>(), op.grad.as<T>()},
               {{op.x.as<T>()}, {op.length + op.gap}, op.out.as<T>(), op.outer, op.length, 1});
  });
}

}  // namespace warpstep::cuda
