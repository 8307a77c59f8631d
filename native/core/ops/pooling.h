#pragma once

#include "core/ops/op.h"
#include "math/windows.h"

namespace warpstep {

using WinnerTypes = TypeList<uint8_t, int32_t>;

// Both images are [outer, rows, columns, inner]: channels-last has inner = C, and NCHW has inner = 1. Every window
// holds at least one pixel, and there is no dilation.
struct MaxPool {
  int64_t outer, inner;
  SlidingWindow rows, columns;
  // Going backward, `output` holds its gradient, and `input` gets its own.
  bool backward;
  Dense input, output;
  // For each output, which tap of its window won, counted row by row. Optional going forward.
  Dense winners;

  // As in PyTorch, NaN beats every number, and the first of equals wins.
  template <class W>
  WS_INLINE static bool beats(W value, W best) {
    return value > best || value != value;
  }

  // Calls visit(pixel, tap) for the input pixels in the window of an output pixel.
  template <class Visit>
  WS_INLINE void forEachTap(int32_t row, int32_t column, Visit visit) const {
    const int32_t top = rows.at(row, 0), left = columns.at(column, 0);
    for (int32_t y = top < 0 ? 0 : top; y < top + rows.size && y < rows.input; ++y) {
      for (int32_t x = left < 0 ? 0 : left; x < left + columns.size && x < columns.input; ++x)
        visit(int64_t(y) * columns.input + x, (y - top) * columns.size + x - left);
    }
  }

  // Calls visit(pixel, tap) for the output pixels whose windows hold an input pixel, given the last row and column
  // whose windows start at or before it.
  template <class Visit>
  WS_INLINE void forEachWindow(int32_t row, int32_t column, int32_t lastRow, int32_t lastColumn, Visit visit) const {
    lastRow = lastRow < rows.output ? lastRow : rows.output - 1;
    lastColumn = lastColumn < columns.output ? lastColumn : columns.output - 1;
    for (int32_t y = lastRow; y >= 0 && row - rows.at(y, 0) < rows.size; --y) {
      for (int32_t x = lastColumn; x >= 0 && column - columns.at(x, 0) < columns.size; --x)
        visit(int64_t(y) * columns.output + x, (row - rows.at(y, 0)) * columns.size + column - columns.at(x, 0));
    }
  }

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

}  // namespace warpstep
