#include "core/ops/pooling.h"

#include <vector>

#include "core/dispatch.h"
#include "core/parallel.h"

namespace warpstep {
namespace {

template <class T, class Winner>
void poolLine(const MaxPool& op, int64_t line, Wide<T>* best, int32_t* taps) {
  const int64_t inner = op.inner;
  const T* image = op.input.as<T>() + line / op.rows.output * op.rows.input * op.columns.input * inner;
  for (int32_t column = 0; column < op.columns.output; ++column) {
    bool first = true;
    op.forEachTap(int32_t(line % op.rows.output), column, [&](int64_t pixel, int32_t tap) {
      for (int64_t i = 0; i < inner; ++i) {
        const auto value = convert<Wide<T>>(image[pixel * inner + i]);
        const bool wins = first | MaxPool::beats(value, best[i]);
        best[i] = wins ? value : best[i];
        taps[i] = wins ? tap : taps[i];
      }
      first = false;
    });
    const int64_t start = (line * op.columns.output + column) * inner;
    for (int64_t i = 0; i < inner; ++i) op.output.as<T>()[start + i] = convert<T>(best[i]);
    if (op.winners) std::copy_n(taps, inner, op.winners.as<Winner>() + start);
  }
}

template <class T, class Winner>
void unpoolLine(const MaxPool& op, int64_t line, Wide<T>* sums) {
  const int64_t inner = op.inner, start = line / op.rows.input * op.rows.output * op.columns.output * inner;
  const auto row = int32_t(line % op.rows.input);
  const T* upstream = op.output.as<T>() + start;
  const Winner* winners = op.winners.as<Winner>() + start;
  for (int32_t column = 0; column < op.columns.input; ++column) {
    std::fill_n(sums, inner, 0);
    op.forEachWindow(row, column, (row + op.rows.padding) / op.rows.stride,
                     (column + op.columns.padding) / op.columns.stride, [&](int64_t pixel, int32_t tap) {
                       for (int64_t i = 0; i < inner; ++i) {
                         const auto gradient = convert<Wide<T>>(upstream[pixel * inner + i]);
                         sums[i] += winners[pixel * inner + i] == tap ? gradient : 0;
                       }
                     });
    for (int64_t i = 0; i < inner; ++i)
      op.input.as<T>()[(line * op.columns.input + column) * inner + i] = convert<T>(sums[i]);
  }
}

}  // namespace

void MaxPool::runOnCpu() const {
  dispatch(Floats{}, input.dtype, [&](auto tag) {
    dispatch(WinnerTypes{}, winners ? winners.dtype : DType::UInt8, [&](auto winner) {
      using T = WS_TYPE(tag);
      parallelFor(outer * (backward ? rows.input : rows.output), grainFor(columns.input * inner),
                  [&](int64_t begin, int64_t end) {
                    std::vector<Wide<T>> values(inner);
                    std::vector<int32_t> taps(inner);
                    for (int64_t line = begin; line < end; ++line) {
                      if (backward)
                        unpoolLine<T, WS_TYPE(winner)>(*this, line, values.data());
                      else
                        poolLine<T, WS_TYPE(winner)>(*this, line, values.data(), taps.data());
                    }
                  });
    });
  });
}

}  // namespace warpstep
