#include "core/ops/rows.h"

#include <algorithm>

#include "core/dispatch.h"
#include "core/parallel.h"
#include "math/rows.h"

namespace warpstep {
namespace {

template <class T>
Largest<double> largestOf(const T* row, int64_t length) {
  Largest<double> largest;
  for (int64_t i = 0; i < length; ++i) largest = largest.with({convert<double>(row[i]), int32_t(i)});
  return largest;
}

}  // namespace

void Sum::runOnCpu() const {
  constexpr int64_t kColumns = 256;
  const int64_t tiles = divideUp(inner, kColumns);
  dispatch(Floats{}, x.dtype, [&](auto tag) {
    using T = WS_TYPE(tag);
    parallelFor(outer * tiles, grainFor(length * std::min(inner, kColumns)), [&](int64_t begin, int64_t end) {
      double totals[kColumns];
      for (int64_t task = begin; task < end; ++task) {
        const int64_t slab = task / tiles, first = task % tiles * kColumns, columns = std::min(kColumns, inner - first);
        std::fill_n(totals, columns, 0.0);
        for (int64_t row = 0; row < length; ++row) {
          const T* values = x.as<T>() + (slab * length + row) * inner + first;
          for (int64_t column = 0; column < columns; ++column) totals[column] += convert<double>(values[column]);
        }
        for (int64_t column = 0; column < columns; ++column) store(slab * inner + first + column, totals[column]);
      }
    });
  });
}

void Softmax::runOnCpu() const {
  dispatch(Floats{}, x.dtype, [&](auto tag) {
    using T = WS_TYPE(tag);
    parallelFor(rows, grainFor(length), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const T* values = x.as<T>() + row * length;
        const double largest = largestOf(values, length).value;
        double total = 0;
        for (int64_t i = 0; i < length; ++i) total += exp(convert<double>(values[i]) - largest);
        T* results = out.as<T>() + row * length;
        for (int64_t i = 0; i < length; ++i) results[i] = convert<T>(exp(convert<double>(values[i]) - largest) / total);
      }
    });
  });
}

void Argmax::runOnCpu() const {
  dispatch(Floats{}, x.dtype, [&](auto tag) {
    using T = WS_TYPE(tag);
    parallelFor(rows, grainFor(length), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row)
        out.as<int32_t>()[row] = largestOf(x.as<T>() + row * length, length).index;
    });
  });
}

void IndexSelect::runOnCpu() const {
  parallelFor(count, grainFor(rowBytes), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t row = Integers::load<int64_t>(indices.data, indices.dtype, i);
      char* to = out.as<char>() + i * rowBytes;
      if (row >= 0 && row < rows) {
        memmove(to, x.as<char>() + row * rowBytes, rowBytes);
      } else {
        memset(to, 0, rowBytes);
        faults.raise(FaultKind::Index, i, row, rows);
      }
    }
  });
}

}  // namespace warpstep
