#include "core/ops/rows.h"

#include "binding/call.h"

namespace warpstep::binding {

WS_EXPORT(sum) {
  call.stream();
  const int64_t outer = call.count(), length = call.count(), inner = call.count(), results = times(outer, inner);
  const Sum op{
      outer,      length, inner, call.dense(times(results, length), Floats::kMask), call.dense(results, Floats::kMask),
      call.flag()};
  if (results > 0) call.submit(op);
}

WS_EXPORT(softmax) {
  call.stream();
  const int64_t rows = call.count(), length = call.count(), size = times(rows, length);
  const Dense x = call.dense(size, Floats::kMask);
  const Softmax op{rows, length, x, call.dense(size, only(x.dtype))};
  if (size > 0) call.submit(op);
}

WS_EXPORT(argmax) {
  call.stream();
  const int64_t rows = call.count(), length = call.count(INT32_MAX);
  const Argmax op{rows, length, call.dense(times(rows, length), Floats::kMask), call.dense(rows, only(DType::Int32))};
  if (rows > 0) call.submit(op);
}

WS_EXPORT(indexSelect) {
  call.stream();
  const int64_t rows = call.count(), rowLength = call.count(), count = call.count();
  const Dense x = call.dense(times(rows, rowLength), AnyType::kMask);
  const IndexSelect op{rows,
                       rowLength * sizeOf(x.dtype),
                       count,
                       x,
                       call.dense(count, Integers::kMask),
                       call.dense(times(count, rowLength), only(x.dtype)),
                       call.faults()};
  if (count > 0) call.submit(op);
}

}  // namespace warpstep::binding
