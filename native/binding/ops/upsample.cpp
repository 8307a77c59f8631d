#include "core/ops/upsample.h"

#include "binding/call.h"

namespace warpstep::binding {
namespace {

NearestAxis readAxis(Call& call) {
  const int64_t inputs = call.count(NearestAxis::kMaxExtent), outputs = call.count(NearestAxis::kMaxExtent);
  require(inputs > 0 && outputs > 0, "an image needs at least one row and column");
  return {inputs, outputs};
}

UpsampleProblem readProblem(Call& call, uint32_t dtypes) {
  call.stream();
  const int64_t outer = call.count(), inner = call.count(), planes = times(outer, inner);
  const NearestAxis rows = readAxis(call), columns = readAxis(call);
  const Dense input = call.dense(times(planes, times(rows.inputs, columns.inputs)), dtypes);
  const Dense output = call.dense(times(planes, times(rows.outputs, columns.outputs)), only(input.dtype));
  return {outer, inner, rows, columns, input, output};
}

}  // namespace

WS_EXPORT(upsampleNearest) {
  const UpsampleNearest op{readProblem(call, AnyType::kMask)};
  if (op.outer * op.inner > 0) call.submit(op);
}

WS_EXPORT(upsampleNearestBackward) {
  const UpsampleNearestBackward op{readProblem(call, Floats::kMask), call.flag()};
  if (op.outer * op.inner > 0) call.submit(op);
}

}  // namespace warpstep::binding
