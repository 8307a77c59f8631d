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
                     call.optionalDense(n, only(out.dtype)), call.flag()});
}

WS_EXPORT(padMatrices) {
  constexpr uint32_t kDTypes = only(DType::Float16) | only(DType::BFloat16);
  call.stream();
  PadMatrices op;
  while (op.count < op.kMostItems && !call.skipAbsent()) {
    const Strided from = call.source(kDTypes), to = call.destination(kDTypes);
    require(from.rank == 2 && (from.strides[1] == 1 || from.shape[1] == 1), "expected a row-major matrix");
    require(to.rank == 2 && to.strides[1] == 1 && to.strides[0] == to.shape[1] && to.shape[1] % 8 == 0 &&
                from.shape[1] <= INT32_MAX && to.shape[1] - from.shape[1] <= INT32_MAX &&
                reinterpret_cast<uintptr_t>(to.data) % 16 == 0,
            "expected dense rows of whole packs");
    require(from.shape[0] <= to.shape[0] && from.shape[1] <= to.shape[1], "the matrix does not fit");
    op.items[op.count++] = {from.as<uint16_t>(), to.as<uint16_t>(), from.shape[0], from.shape[1],
                            from.strides[0],     to.shape[0],       to.shape[1]};
  }
  call.submit(op);
}

WS_EXPORT(blasVersion) {
  call.returnsNumber(0);
#ifdef WARPSTEP_WITH_CUDA
  call.returnsNumber(cuda::blasVersion());
#endif
}

}  // namespace warpstep::binding
