#include "core/ops/indexing.h"

#include "binding/call.h"

namespace warpstep::binding {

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

WS_EXPORT(indexAdd) {
  call.stream();
  const int64_t rows = call.count(INT32_MAX), rowLength = call.count(), count = call.count(INT32_MAX);
  const Dense x = call.dense(times(count, rowLength), Floats::kMask);
  const IndexAdd op{rows,
                    rowLength,
                    count,
                    x,
                    call.dense(count, Integers::kMask),
                    call.dense(times(rows, rowLength), only(x.dtype) | only(wideOf(x.dtype))),
                    call.flag()};
  if (rows > 0 && rowLength > 0) call.submit(op);
}

}  // namespace warpstep::binding
