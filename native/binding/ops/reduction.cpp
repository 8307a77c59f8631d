#include "core/ops/reduction.h"

#include "binding/call.h"

namespace warpstep::binding {

WS_EXPORT_ENUM(Reducer);

WS_EXPORT(reduce) {
  call.stream();
  Reduce op;
  op.reducer = call.choice<Reducer>();
  op.outer = call.count();
  op.length = call.count(op.givesIndices() ? INT32_MAX : kMaxCount);
  op.inner = call.count();
  op.outerStride = call.count();
  op.rowStride = call.count();
  const int64_t results = times(op.outer, op.inner);
  const bool isEmpty = times(results, op.length) == 0;
  const int64_t span =
      isEmpty ? 0 : times(op.outer - 1, op.outerStride) + times(op.length - 1, op.rowStride) + op.inner;
  op.x = call.dense(span, Floats::kMask);
  op.out = call.dense(results, op.givesIndices() ? only(DType::Int32) : Floats::kMask);
  op.accumulate = call.flag();
  if (results > 0) call.submit(op);
}

}  // namespace warpstep::binding
