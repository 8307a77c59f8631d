// Layer norm. The forward pass reads x once and writes the result; the backward pass reads x and the gradient once.
// each_row.cuh and in_turns.cuh map threads to rows.
#include "core/ops/normalization.h"
#include "cuda/rows/each_row.cuh"
#include "cuda/rows/in_turns.cuh"
#include "cuda/rows/reduction.h"
#include "math/normalization.h"

namespace warpstep::cuda {
namespace {

// An optional array of one row, which a thread may keep its part of.
template <class W>
struct Columns {
  Dense array;
  W absent;
  int keptAs;

  template <class AnyRow, class Kept>
  WS_DEVICE void keep(const AnyRow& row, Kept& kept) const {
    row.forEachPlace(kept.slots(), [&](const auto& chunk) {
      W values[kLengthOf<decltype(chunk)>];
      row.loadColumns(array, chunk, absent, values);
      kept.store(chunk, keptAs, values);
    });
  }

  template <class AnyRow, class AnyChunk, class Kept, int N>
  WS_DEVICE void read(const AnyRow& row, const AnyChunk& chunk, const Kept& kept, W (&values)[N]) const {
    if (kept.holds(chunk))
      kept.load(chunk, keptAs, values);
    else
      row.loadColumns(array, chunk, absent, values);
  }
};

// Divides by a row's length in three instructions: a product, and a correction by its residual.
template <class W>
struct Averaging {
  W length, reciprocal;

  explicit Averaging(int64_t count) : length(W(count)), reciprocal(1 / W(count)) {}

  WS_DEVICE W operator()(W sum) const {
    const W estimate = sum * reciprocal;
    return isinf(sum) ? sum : fma(fma(-estimate, length, sum), reciprocal, estimate);
  }
};

template <class T>
struct LayerNormBody {
  using Element = T;
  using W = Wide<T>;
  enum { kWeights, kBiases, kKept };
  static constexpr int kInputs = 1, kLargestGroup = 512;
  static constexpr bool kWrites = true;
  Dense weight, bias;
  RowStatistics<W>* statistics;
  Averaging<W> average;
  W eps;

  WS_DEVICE W padding() const { return 0; }

  template <class AnyRow>
  WS_DEVICE void operator()(const AnyRow& row, RowTask task, T* out) const {
    normalize(row, task, out, [&](const auto& chunk, auto& weights, auto& biases) {
      row.loadColumns(weight, chunk, 1, weights);
      row.loadColumns(bias, chunk, 0, biases);
    });
  }

  template <class AnyRow, class Kept>
  WS_DEVICE void start(const AnyRow& row, Kept& kept) const {
    Columns<W>{weight, 1, kWeights}.keep(row, kept);
    Columns<W>{bias, 0, kBiases}.keep(row, kept);
  }

  template <class AnyRow, class Kept>
  WS_DEVICE void operator()(const AnyRow& row, RowTask task, T* out, Kept& kept, bool) const {
    normalize(row, task, out, [&](const auto& chunk, auto& weights, auto& biases) {
      Columns<W>{weight, 1, kWeights}.read(row, chunk, kept, weights);
      Columns<W>{bias, 0, kBiases}.read(row, chunk, kept, biases);
    });
  }

  template <class Kept>
  WS_DEVICE void finish(Kept&) const {}

  // The variance is a second pass about the mean, which costs no memory traffic and does not cancel.
  template <class AnyRow, class ReadParameters>
  WS_DEVICE void normalize(const AnyRow& row, RowTask task, T* out, ReadParameters readParameters) const {
    W sum = 0, squares = 0;
    row.forEach([&](const auto& chunk) {
#pragma unroll
      for (const W x : chunk.values[0]) sum += x;
    });
    const W mean = average(row.group().reduce(sum));
    row.forEach([&](const auto& chunk) {
      constexpr int N = kLengthOf<decltype(chunk)>;
      W distances[N];
#pragma unroll
      for (int i = 0; i < N; ++i) distances[i] = chunk.values[0][i] - mean;
      row.zeroOutside(chunk, distances);
#pragma unroll
      for (const W distance : distances) squares += distance * distance;
    });
    const RowStatistics<W> own{mean, rsqrt(average(row.group().reduce(squares)) + eps)};
    if (statistics && task.exists && row.group().member() == 0) statistics[task.index] = own;
    row.forEach([&](const auto& chunk) {
      constexpr int N = kLengthOf<decltype(chunk)>;
      W weights[N], results[N];
      readParameters(chunk, weights, results);
#pragma unroll
      for (int i = 0; i < N; ++i) results[i] += own.normalize(chunk.values[0][i]) * weights[i];
      row.store(out, chunk, results);
    });
  }
};

template <class W>
struct GradientSums {
  W grads, products;

  WS_DEVICE GradientSums operator+(GradientSums other) const {
    return {grads + other.grads, products + other.products};
  }
};

// Input 0 is x, and input 1 the gradient of the result. Each thread sums the weight and bias gradients of its columns
// as it goes, in what it keeps or else in `partials`. That is [blocks, 2, length], and is summed afterwards.
template <class T>
struct LayerNormBackwardBody {
  using Element = T;
  using W = Wide<T>;
  enum { kWeightSums, kBiasSums, kWeights, kKept };
  static constexpr int kInputs = 2, kLargestGroup = 512, kRowsPerSector = 32 / sizeof(RowStatistics<W>);
  Dense weight;
  const RowStatistics<W>* statistics;
  Averaging<W> average;
  int64_t length;
  W* partials;

  WS_DEVICE W padding() const { return 0; }
  WS_DEVICE W* ownPartials(int which) const { return partials + (int64_t(blockIdx.x) * 2 + which) * length; }
  WS_DEVICE void prefetch(int64_t index) const { prefetchToL1(statistics + index); }

  template <class AnyRow, class Kept>
  WS_DEVICE void start(const AnyRow& row, Kept& kept) const {
    Columns<W>{weight, 1, kWeights}.keep(row, kept);
    Columns<W>{{}, 0, kWeightSums}.keep(row, kept);
    Columns<W>{{}, 0, kBiasSums}.keep(row, kept);
  }

  template <class AnyRow, class Kept>
  WS_DEVICE void operator()(AnyRow row, RowTask task, T* out, Kept& kept, bool isFirst) const {
    const auto own = task.exists ? statistics[task.index] : RowStatistics<W>{};
    // A chunk's gradients with respect to its normalized values.
    const auto findGrads = [&](const auto& chunk, auto& grads) {
      Columns<W>{weight, 1, kWeights}.read(row, chunk, kept, grads);
#pragma unroll
      for (int i = 0; i < kLengthOf<decltype(chunk)>; ++i) grads[i] *= chunk.values[1][i];
    };

    // Where instructions are short and registers are not, they take the place of input 1.
    constexpr bool kCachesGrads = AnyRow::kAllCached && sizeof(T) == 2;
    W cachedGrads[AnyRow::kSlots][AnyRow::kLongestChunk];
    GradientSums<W> sums{};
    row.forEach([&](const auto& chunk) {
      constexpr int N = kLengthOf<decltype(chunk)>;
      W normalized[N], grads[N];
      findGrads(chunk, grads);
#pragma unroll
      for (int i = 0; i < N; ++i) normalized[i] = own.normalize(chunk.values[0][i]);
      row.zeroOutside(chunk, normalized);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        sums = sums + GradientSums<W>{grads[i], grads[i] * normalized[i]};
        if constexpr (kCachesGrads) cachedGrads[chunk.slot][i] = grads[i];
      }
      if (!kept.holds(chunk) && !partials) return;
#pragma unroll
      for (const int which : {kWeightSums, kBiasSums}) {
        W totals[N];
        Columns<W>{{isFirst ? nullptr : ownPartials(which), dtypeOf<W>()}, 0, which}.read(row, chunk, kept, totals);
#pragma unroll
        for (int i = 0; i < N; ++i) totals[i] += chunk.values[1][i] * (which == kWeightSums ? normalized[i] : 1);
        if (kept.holds(chunk))
          kept.store(chunk, which, totals);
        else if constexpr (!AnyRow::kAllCached)
          row.template store<false>(ownPartials(which), chunk, totals);
      }
    });
    sums = row.group().reduce(sums);
    row.forgetValues();
    const W meanGrad = average(sums.grads), meanProduct = average(sums.products);

    row.forEach([&](const auto& chunk) {
      constexpr int N = kLengthOf<decltype(chunk)>;
      W results[N];
      if constexpr (!kCachesGrads) findGrads(chunk, results);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if constexpr (kCachesGrads) results[i] = cachedGrads[chunk.slot][i];
        results[i] = own.gradient(results[i], own.normalize(chunk.values[0][i]), meanGrad, meanProduct);
      }
      row.store(out, chunk, results);
    });
  }

  template <class Kept>
  WS_DEVICE void finish(Kept& kept) const {
    if (!partials) return;
#pragma unroll
    for (const int which : {kWeightSums, kBiasSums}) kept.addUp(which, ownPartials(which));
  }
};

}  // namespace
}  // namespace warpstep::cuda

namespace warpstep {

void LayerNorm::runOnCuda(cuda::Stream& stream) const {
  using namespace cuda;
  dispatch(Floats{}, x.dtype, [&](auto tag) {
    using T = WS_TYPE(tag);
    using W = Wide<T>;
    using Body = LayerNormBody<T>;
    const Body body{weight, bias, statistics.as<RowStatistics<W>>(), Averaging<W>(length), W(eps)};
    const RowsOf<Body> all{{x.as<T>()}, {length}, out.as<T>(), rows, length, 1};
    const auto bodyFor = [&](int64_t) { return body; };
    if (tryTilesInTurns<Body>(stream, all, bodyFor)) return;
    if (all.areWhole() && isAligned(weight.data) && isAligned(bias.data))
      return launchGroups<Packing::Whole>(stream, body, all);
    // In other rows the weight and bias must be shifted differently for each, which 16-bit rows have no time for.
    if constexpr (sizeof(T) == 2)
      launchInTurns<Body>(stream, all, bodyFor);
    else if (all.areInPhase())
      launchGroups<Packing::InPhase>(stream, body, all);
    else
      launchGroups<Packing::Shifted>(stream, body, all);
  });
}

void LayerNormBackward::runOnCuda(cuda::Stream& stream) const {
  using namespace cuda;
  dispatch(Floats{}, x.dtype, [&](auto tag) {
    using T = WS_TYPE(tag);
    using W = Wide<T>;
    using Body = LayerNormBackwardBody<T>;
    const RowsOf<Body> all{{x.as<T>(), gradOutput.as<T>()}, {length, length}, gradInput.as<T>(), rows, length, 1};
    int64_t partialRows = 0;
    W* partials = nullptr;
    const auto bodyFor = [&](int64_t blocks) {
      partialRows = blocks;
      if (gradParameters) partials = stream.scratch<W>(blocks * 2 * length);
      return Body{weight, statistics.as<RowStatistics<W>>(), Averaging<W>(length), length, partials};
    };
    if (!tryTilesInTurns<Body>(stream, all, bodyFor)) launchInTurns<Body>(stream, all, bodyFor);
    if (partials) sumRowsWithoutScratch(stream, {partials, dtypeOf<W>()}, partialRows, 2 * length, gradParameters);
  });
}

}  // namespace warpstep
