#include "core/ops/matmul.h"

#include "binding/call.h"

namespace warpstep::binding {

namespace {

// Reads a matrix's layout, and then the view that must hold all its batches.
Matrix readMatrix(Call& call, int64_t batches, int64_t rows, int64_t columns, bool transposed, uint32_t dtypes) {
  if (transposed) std::swap(rows, columns);
  const int64_t leading = call.count(INT32_MAX), batchStride = call.count();
  require(leading >= columns, "the rows overlap");
  const int64_t span = times(batches - 1, batchStride) + times(rows - 1, leading) + columns;
  return {call.dense(span, dtypes), transposed, leading, batchStride};
}

}  // namespace

WS_EXPORT(matmul) {
  call.stream();
  const int64_t batches = call.count();
  const int64_t m = call.count(INT32_MAX), n = call.count(INT32_MAX), k = call.count(INT32_MAX);
  require(batches > 0 && m > 0 && n > 0 && k > 0, "an empty product has nothing to launch");
  const Matrix a = readMatrix(call, batches, m, k, call.flag(), Floats::kMask);
  const Matrix b = readMatrix(call, batches, k, n, call.flag(), only(a.dtype));
  const Matrix out = readMatrix(call, batches, m, n, false, only(a.dtype) | only(wideOf(a.dtype)));
  require(batches == 1 || out.batchStride > 0, "the destination repeats an element");
  call.submit(Matmul{m, n, k, a, b, out, call.flag(), out.leading, out.batchStride, batches,
                     call.optionalDense(n, only(out.dtype))});
}

WS_EXPORT(blasVersion) {
  call.returnsNumber(0);
#ifdef WARPSTEP_WITH_CUDA
  call.returnsNumber(cuda::blasVersion());
#endif
}

}  // namespace warpstep::binding
