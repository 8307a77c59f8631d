// Layer norm. The forward pass reads x once and writes the result; the backward pass reads x and the gradient once.
#include "core/ops/normalization.h"
#include "cuda/rows/each_row.cuh"
#include "cuda/rows/reduction.h"
#include "math/normalization.h"

namespace warpstep::cuda {
namespace {

// The variance is a second pass about the mean, which costs no memory traffic and does not cancel.
template <class T>
struct LayerNormBody {
  using Element = T;
  using W = Wide<T>;
  static constexpr int kInputs = 1, kLargestGroup = 512;
  static constexpr bool kWrites = true, kTakesInnerDim = false;
  Dense weight, bias;
  RowStatistics<W>* statistics;
  W length, eps;

  WS_DEVICE W padding() const { return 0; }

  template <class AnyRow>
  WS_DEVICE void operator()(const AnyRow& row, RowTask task, T* out) const {
    constexpr int N = AnyRow::N;
    W sum = 0, squares = 0;
    row.forEach([&](const auto& chunk) {
#pragma unroll
      for (const W x : chunk.values[0]) sum += x;
    });
    const W mean = row.group().reduce(sum) / length;
    row.forEach([&](const auto& chunk) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const W distance = row.has(chunk, i) ? chunk.values[0][i] - mean : 0;
        squares += distance * distance;
      }
    });
    const RowStatistics<W> own{mean, rsqrt(row.group().reduce(squares) / length + eps)};
    if (statistics && task.leads) statistics[task.index] = own;
    row.forEach([&](const auto& chunk) {
      W weights[N], results[N];
      row.loadColumns(weight, chunk, 1, weights);
      row.loadColumns(bias, chunk, 0, results);
#pragma unroll
      for (int i = 0; i < N; ++i) results[i] += own.normalize(chunk.values[0][i]) * weights[i];
      row.store(out, chunk, results);
    });
  }
};

// Each cached column also needs two sums. Whole rows have registers for four chunks, which lets one warp take a row of
// 1024 16-bit values, with no barrier.
template <class T, Packing Packs>
struct BackwardShape {
  static constexpr int kCached = Packs == Packing::Whole && sizeof(T) < 8 ? 4 : 2, kLargestGroup = 1024 / kCached;
  using OwnRow = Row<T, 2, Packs, kCached>;
};

template <class W>
struct GradientSums {
  W grads, products;

  WS_DEVICE GradientSums operator+(GradientSums other) const {
    return {grads + other.grads, products + other.products};
  }
};

// The grid fills the card once, and group g takes rows g, g + groups, and so on. A thread therefore meets the same
// columns in every row, and sums their weight and bias gradients as it goes: in registers for its cached chunks, and in
// `partials` for any others. `partials` is [groups, 2, length], and is summed afterwards.
template <class T, Packing Packs>
__global__ void __launch_bounds__(BackwardShape<T, Packs>::kCached == 4 && sizeof(T) == 2 ? 384 : 512, 1)
    layerNormBackwardRows(LayerNormBackward op, RowGroup group, int64_t groups, Wide<T>* partials) {
  awaitEarlierKernels();
  using W = Wide<T>;
  using OwnRow = typename BackwardShape<T, Packs>::OwnRow;
  constexpr int N = OwnRow::N, kCached = OwnRow::kCachedChunks;
  const int64_t ownGroup = group.indexInGrid();
  W* const ownPartials = partials + ownGroup * 2 * op.length;
  W parameterSums[kCached][2][N] = {};

#pragma unroll 1
  for (int64_t first = 0; first < op.rows; first += groups) {
    const int64_t index = first + ownGroup, start = index * op.length;
    const bool exists = ownGroup < groups && index < op.rows, isLast = index + groups >= op.rows;
    const T* const inputs[2] = {op.x.as<T>() + start, op.gradOutput.as<T>() + start};
    const OwnRow row(group, inputs, exists ? uint32_t(op.length) : 0, 1, 0, op.gradInput.as<T>() + start);
    const auto own = exists ? op.statistics.as<RowStatistics<W>>()[index] : RowStatistics<W>{};

    GradientSums<W> sums{};
    row.forEach([&](const auto& chunk) {
      W weights[N];
      row.loadColumns(op.weight, chunk, 1, weights);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const W grad = chunk.values[1][i] * weights[i];
        if (row.has(chunk, i)) sums = sums + GradientSums<W>{grad, grad * own.normalize(chunk.values[0][i])};
      }
      // The sums leave room for few threads, too few to hide the latency of device memory.
      if (!isLast && chunk.slot < kCached) {
#pragma unroll
        for (const T* input : inputs) prefetchToL2(input + groups * op.length + chunk.at);
      }
    });
    sums = group.reduce(sums);
    const W meanGrad = sums.grads / W(op.length), meanProduct = sums.products / W(op.length);

    row.forEach([&](const auto& chunk) {
      W results[N], terms[2][N];
      row.loadColumns(op.weight, chunk, 1, results);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const W normalized = own.normalize(chunk.values[0][i]), grad = chunk.values[1][i];
        results[i] = own.gradient(grad * results[i], normalized, meanGrad, meanProduct);
        terms[0][i] = grad * normalized;
        terms[1][i] = grad;
      }
      row.store(op.gradInput.as<T>() + start, chunk, results);
      if (!partials) return;
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        W* const stored = ownPartials + which * op.length;
        const auto keep = [&](const W(&sum)[N]) {
          if (Packs == Packing::Whole)
            row.store(stored, chunk, sum);
          else
            row.storeEach(stored, chunk, sum);
        };
        if (chunk.slot < kCached) {
          auto& sum = parameterSums[chunk.slot % kCached][which];
#pragma unroll
          for (int i = 0; i < N; ++i) sum[i] += terms[which][i];
          if (isLast) keep(sum);
        } else {
          W sum[N];
          row.loadColumns(Dense{first > 0 ? stored : nullptr, dtypeOf<W>()}, chunk, 0, sum);
#pragma unroll
          for (int i = 0; i < N; ++i) sum[i] += terms[which][i];
          keep(sum);
        }
      }
    });
  }
}

template <class T, Packing Packs>
void launchBackward(Stream& stream, const LayerNormBackward& op) {
  using W = Wide<T>;
  using Shape = BackwardShape<T, Packs>;
  constexpr int V = kPackLength<T>;
  const auto kernel = layerNormBackwardRows<T, Packs>;
  const RowGroup group =
      groupToCache<typename Shape::OwnRow>(op.length + (Packs == Packing::Whole ? 0 : V - 1), 2, Shape::kLargestGroup);
  const int threads = group.gridFor(1).threads;
  int blocksEach = 1;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocksEach, kernel, threads, 0));
  const int64_t resident = int64_t(stream.properties().multiprocessors) * blocksEach * (threads / group.size);
  // Every group gets a row, and about as many as the others. Rows a multiple of V apart are cut into packs alike.
  const int64_t rounds = divideUp(op.rows, std::max<int64_t>(resident / V, 1) * V);
  const int64_t groups = std::min(op.rows, roundUp(divideUp(op.rows, rounds), V)), columns = 2 * op.length;
  W* partials = op.gradParameters ? stream.scratch<W>(groups * columns) : nullptr;
  launch(stream, kernel, group.gridFor(groups), op, group, groups, partials);
  if (partials)
    reduceWithoutScratch(
        stream, {Reducer::Sum, 1, groups, columns, 0, columns, {partials, dtypeOf<W>()}, op.gradParameters, false});
}

}  // namespace
}  // namespace warpstep::cuda

namespace warpstep {

void LayerNorm::runOnCuda(cuda::Stream& stream) const {
  using namespace cuda;
  dispatch(Floats{}, x.dtype, [&](auto tag) {
    using T = WS_TYPE(tag);
    using W = Wide<T>;
    forEachRow(stream, LayerNormBody<T>{weight, bias, statistics.as<RowStatistics<W>>(), W(length), W(eps)},
               {{x.as<T>()}, out.as<T>(), rows, length, 1, length}, isAligned(weight.data) && isAligned(bias.data));
  });
}

void LayerNormBackward::runOnCuda(cuda::Stream& stream) const {
  using namespace cuda;
  const bool aligned =
      isAligned(x.data) && isAligned(gradOutput.data) && isAligned(weight.data) && isAligned(gradInput.data);
  dispatch(Floats{}, x.dtype, [&](auto tag) {
    using T = WS_TYPE(tag);
    if (aligned && length % kPackLength<T> == 0)
      launchBackward<T, Packing::Whole>(stream, *this);
    else
      launchBackward<T, Packing::Shifted>(stream, *this);
  });
}

}  // namespace warpstep
