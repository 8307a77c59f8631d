#include "core/ops/normalization.h"

#include "binding/call.h"

namespace warpstep::binding {
namespace {

// Reads the sizes that Softmax and SoftmaxBackward share, and returns the array that has the outer stride.
template <class Op>
Dense readSoftmaxShape(Call& call, Op& op, int64_t& size) {
  call.stream();
  op.outer = call.count();
  op.length = call.count(INT32_MAX);
  op.inner = call.count(INT32_MAX);
  op.outerStride = call.count();
  op.logarithm = call.flag();
  size = times(op.outer, op.length * op.inner);
  return call.dense(size == 0 ? 0 : times(op.outer - 1, op.outerStride) + op.length * op.inner, Floats::kMask);
}

}  // namespace

WS_EXPORT(softmax) {
  Softmax op;
  int64_t size = 0;
  op.x = readSoftmaxShape(call, op, size);
  op.out = call.dense(size, only(op.x.dtype));
  if (size > 0) call.submit(op);
}

WS_EXPORT(softmaxBackward) {
  SoftmaxBackward op;
  int64_t size = 0;
  op.gradOutput = readSoftmaxShape(call, op, size);
  op.y = call.dense(size, only(op.gradOutput.dtype));
  op.out = call.dense(size, only(op.gradOutput.dtype));
  if (size > 0) call.submit(op);
}

WS_EXPORT(layerNorm) {
  call.stream();
  const int64_t rows = call.count(), length = call.count(INT32_MAX), size = times(rows, length);
  const double eps = call.number();
  const Dense x = call.dense(size, Floats::kMask);
  const uint32_t own = only(x.dtype), wide = only(wideOf(x.dtype));
  const LayerNorm op{rows,
                     length,
                     eps,
                     x,
                     call.optionalDense(length, own | wide),
                     call.optionalDense(length, own | wide),
                     call.dense(size, own),
                     call.optionalDense(2 * rows, wide)};
  if (size > 0) call.submit(op);
}

WS_EXPORT(layerNormBackward) {
  call.stream();
  const int64_t rows = call.count(), length = call.count(INT32_MAX), size = times(rows, length);
  const Dense x = call.dense(size, Floats::kMask);
  const uint32_t own = only(x.dtype), wide = only(wideOf(x.dtype));
  const LayerNormBackward op{rows,
                             length,
                             x,
                             call.dense(size, own),
                             call.optionalDense(length, own | wide),
                             call.dense(2 * rows, wide),
                             call.dense(size, own),
                             call.optionalDense(2 * length, wide)};
  if (size > 0) call.submit(op);
}

}  // namespace warpstep::binding
