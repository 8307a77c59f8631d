#include "core/ops/upsample.h"

#include "binding/call.h"

namespace warpstep::binding {
namespace {

NearestAxis readAxis(Call& call) {
  const int64_t inputs = call.count(NearestAxis::kMaxExtent), outputs = call.count(NearestAxis::kMaxExtent);
  require(inputs > 0 && outputs > 0, "an image needs at least one row and column");
  return {inputs, outputs};
}

template <class Op>
void submitUpsample(Call& call, uint32_t dtypes) {
  call.stream();
  const int64_t outer = call.count(), inner = call.count(), planes = times(outer, inner);
  const NearestAxis rows = readAxis(call), columns = readAxis(call);
  const Dense input = call.dense(times(planes, times(rows.inputs, columns.inputs)), dtypes);
  const Dense output = call.dense(times(planes, times(rows.outputs, columns.outputs)), only(input.dtype));
  if (planes > 0) call.submit(Op{{outer, inner, rows, columns, input, output}});
}

}  // namespace

WS_EXPORT(upsampleNearest) { submitUpsample<UpsampleNearest>(call, AnyType::kMask); }

WS_EXPORT(upsampleNearestBackward) { submitUpsample<UpsampleNearestBackward>(call, Floats::kMask); }

}  // namespace warpstep::binding
