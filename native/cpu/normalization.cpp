// Each row is widened into a buffer, worked on there, and narrowed again. Its sums are kept in double.
#include "core/ops/normalization.h"

#include <algorithm>
#include <vector>

#include "core/dispatch.h"
#include "core/parallel.h"
#include "math/normalization.h"

namespace warpstep {
namespace {

template <class T, class W>
void readRow(const T* from, int64_t step, std::vector<W>& row) {
  for (size_t i = 0; i < row.size(); ++i) row[i] = convert<W>(from[i * step]);
}

template <class T, class Value>
void writeRow(T* to, int64_t step, int64_t length, const Value& valueAt) {
  for (int64_t i = 0; i < length; ++i) to[i * step] = convert<T>(valueAt(i));
}

// In several interleaved sums, so that the loop vectorises.
template <class Term>
double sumOf(int64_t length, const Term& termAt) {
  constexpr int kWays = 8;
  double ways[kWays] = {}, total = 0;
  int64_t at = 0;
  for (; at + kWays <= length; at += kWays) {
    for (int i = 0; i < kWays; ++i) ways[i] += termAt(at + i);
  }
  for (; at < length; ++at) total += termAt(at);
  for (const double way : ways) total += way;
  return total;
}

template <class W>
std::vector<W> widened(const Dense& array, int64_t length, W absent) {
  std::vector<W> values(length, absent);
  for (int64_t i = 0; array && i < length; ++i) values[i] = Floats::load<W>(array.data, array.dtype, i);
  return values;
}

// Where a row of a softmax starts, in an array with this outer stride.
int64_t startOf(int64_t row, int64_t inner, int64_t outerStride) { return row / inner * outerStride + row % inner; }

}  // namespace

void Softmax::runOnCpu() const {
  dispatch(Floats{}, x.dtype, [&](auto tag) {
    using T = WS_TYPE(tag);
    using W = Wide<T>;
    parallelFor(outer * inner, grainFor(length), [&](int64_t begin, int64_t end) {
      std::vector<W> values(length), powers(length);
      for (int64_t row = begin; row < end; ++row) {
        readRow(x.as<T>() + startOf(row, inner, outerStride), inner, values);
        W largest = -INFINITY;
        for (const W value : values) largest = std::max(largest, value);
        for (int64_t i = 0; i < length; ++i) powers[i] = expFor<T>(values[i] - largest);
        const double total = sumOf(length, [&](int64_t i) { return powers[i]; });
        T* results = out.as<T>() + startOf(row, inner, length * inner);
        if (logarithm)
          writeRow(results, inner, length,
                   [&, shift = W(log(total))](int64_t i) { return values[i] - largest - shift; });
        else
          writeRow(results, inner, length, [&](int64_t i) { return powers[i] / W(total); });
      }
    });
  });
}

void SoftmaxBackward::runOnCpu() const {
  dispatch(Floats{}, y.dtype, [&](auto tag) {
    using T = WS_TYPE(tag);
    using W = Wide<T>;
    parallelFor(outer * inner, grainFor(length), [&](int64_t begin, int64_t end) {
      std::vector<W> grads(length), ys(length);
      for (int64_t row = begin; row < end; ++row) {
        const int64_t start = startOf(row, inner, length * inner);
        readRow(gradOutput.as<T>() + startOf(row, inner, outerStride), inner, grads);
        readRow(y.as<T>() + start, inner, ys);
        const W total = W(sumOf(length, [&](int64_t i) { return softmaxGradientTerm(logarithm, grads[i], ys[i]); }));
        writeRow(out.as<T>() + start, inner, length,
                 [&](int64_t i) { return softmaxGradient<T>(logarithm, grads[i], ys[i], total); });
      }
    });
  });
}

void LayerNorm::runOnCpu() const {
  dispatch(Floats{}, x.dtype, [&](auto tag) {
    using T = WS_TYPE(tag);
    using W = Wide<T>;
    const auto weights = widened<W>(weight, length, 1), biases = widened<W>(bias, length, 0);
    parallelFor(rows, grainFor(length), [&](int64_t begin, int64_t end) {
      std::vector<W> values(length);
      for (int64_t row = begin; row < end; ++row) {
        readRow(x.as<T>() + row * length, 1, values);
        const double mean = sumOf(length, [&](int64_t i) { return values[i]; }) / length;
        const double squares = sumOf(length, [&](int64_t i) { return (values[i] - mean) * (values[i] - mean); });
        const RowStatistics<W> own{W(mean), W(1 / sqrt(squares / length + eps))};
        if (statistics) statistics.as<RowStatistics<W>>()[row] = own;
        writeRow(out.as<T>() + row * length, 1, length,
                 [&](int64_t i) { return own.normalize(values[i]) * weights[i] + biases[i]; });
      }
    });
  });
}

void LayerNormBackward::runOnCpu() const {
  // Each run of rows sums the parameters' gradients by itself, and the runs are then added in order.
  constexpr int64_t kMostRuns = 64;
  const int64_t grain = std::max(grainFor(length), divideUp(rows, kMostRuns)), runs = divideUp(rows, grain);
  std::vector<double> partials(runs * 2 * length);
  dispatch(Floats{}, x.dtype, [&](auto tag) {
    using T = WS_TYPE(tag);
    using W = Wide<T>;
    const auto weights = widened<W>(weight, length, 1);
    parallelFor(rows, grain, [&](int64_t begin, int64_t end) {
      std::vector<W> normalized(length), grads(length);
      double* sums = &partials[begin / grain * 2 * length];
      for (int64_t row = begin; row < end; ++row) {
        const auto own = statistics.as<RowStatistics<W>>()[row];
        readRow(x.as<T>() + row * length, 1, normalized);
        readRow(gradOutput.as<T>() + row * length, 1, grads);
        for (int64_t i = 0; i < length; ++i) {
          normalized[i] = own.normalize(normalized[i]);
          sums[i] += grads[i] * normalized[i];
          sums[length + i] += grads[i];
          grads[i] *= weights[i];
        }
        const W meanGrad = W(sumOf(length, [&](int64_t i) { return grads[i]; }) / length);
        const W meanProduct = W(sumOf(length, [&](int64_t i) { return grads[i] * normalized[i]; }) / length);
        writeRow(gradInput.as<T>() + row * length, 1, length,
                 [&](int64_t i) { return own.gradient(grads[i], normalized[i], meanGrad, meanProduct); });
      }
    });
    for (int64_t i = 0; gradParameters && i < 2 * length; ++i)
      gradParameters.as<W>()[i] = W(sumOf(runs, [&](int64_t run) { return partials[run * 2 * length + i]; }));
  });
}

}  // namespace warpstep
