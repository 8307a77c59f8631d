#include "core/ops/boxes.h"

#include "binding/call.h"

namespace warpstep::binding {

WS_EXPORT(matchAnchors) {
  call.stream();
  MatchAnchors op{};
  op.anchorCount = call.count();
  op.images = call.count();
  op.boxesPerImage = call.count();
  op.classes = call.count(INT32_MAX);
  op.positiveIou = call.number();
  op.negativeIou = call.number();
  const int64_t boxes = times(op.images, op.boxesPerImage), results = times(op.images, op.anchorCount);
  op.anchors = call.dense(times(op.anchorCount, 4), WideFloats::kMask);
  op.boxes = call.dense(times(boxes, 4), only(op.anchors.dtype));
  op.boxLabels = call.dense(boxes, Integers::kMask);
  op.bestIous = call.dense(boxes, only(op.anchors.dtype));
  op.labels = call.dense(results, only(DType::Int32));
  op.targets = call.dense(times(results, 4), only(op.anchors.dtype));
  op.faults = call.faults();
  if (results > 0) call.submit(op);
}

WS_EXPORT(nms) {
  call.stream();
  const int64_t count = call.count(Nms::kMaxBoxes);
  const Nms op{count,
               call.number(),
               call.dense(4 * count, WideFloats::kMask),
               call.dense(count, Floats::kMask),
               call.optionalDense(count, Integers::kMask),
               call.dense(count, only(DType::Bool))};
  if (count > 0) call.submit(op);
}

}  // namespace warpstep::binding
