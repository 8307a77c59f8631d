#include "core/ops/upsample.h"

#include <vector>

#include "core/dispatch.h"
#include "core/parallel.h"

namespace warpstep {

void UpsampleNearest::runOnCpu() const {
  dispatchWidth(sizeOf(input.dtype), [&](auto tag) {
    using T = WS_TYPE(tag);
    parallelFor(outer * rows.outputs, grainFor(columns.outputs * inner), [&](int64_t begin, int64_t end) {
      for (int64_t line = begin; line < end; ++line) {
        const int64_t sourceLine = line / rows.outputs * rows.inputs + rows.sourceOf(int32_t(line % rows.outputs));
        const T* from = input.as<T>() + sourceLine * columns.inputs * inner;
        T* to = output.as<T>() + line * columns.outputs * inner;
        for (int32_t column = 0; column < columns.outputs; ++column) {
          const T* pixel = from + columns.sourceOf(column) * inner;
          for (int64_t i = 0; i < inner; ++i) *to++ = pixel[i];
        }
      }
    });
  });
}

void UpsampleNearestBackward::runOnCpu() const {
  const int64_t lineSize = columns.inputs * inner;
  dispatch(Floats{}, input.dtype, [&](auto tag) {
    using T = WS_TYPE(tag);
    parallelFor(outer * rows.inputs, grainFor(lineSize), [&](int64_t begin, int64_t end) {
      std::vector<double> sums(lineSize);
      for (int64_t line = begin; line < end; ++line) {
        T* results = input.as<T>() + line * lineSize;
        for (int64_t i = 0; i < lineSize; ++i) sums[i] = accumulate ? convert<double>(results[i]) : 0;
        const int32_t own = int32_t(line % rows.inputs), lastRow = rows.firstReaderOf(own + 1);
        for (int32_t row = rows.firstReaderOf(own); row < lastRow; ++row) {
          const T* from = output.as<T>() + (line / rows.inputs * rows.outputs + row) * columns.outputs * inner;
          for (int32_t column = 0; column < columns.outputs; ++column) {
            double* pixel = sums.data() + columns.sourceOf(column) * inner;
            for (int64_t i = 0; i < inner; ++i) pixel[i] += convert<double>(*from++);
          }
        }
        for (int64_t i = 0; i < lineSize; ++i) results[i] = convert<T>(sums[i]);
      }
    });
  });
}

}  // namespace warpstep
