#include "core/ops/reduction.h"

#include "binding/call.h"

namespace warpstep::binding {
namespace {

Slabs readSlabs(Call& call, const Reduce& op, uint32_t dtypes) {
  const int64_t outerStride = call.count(), rowStride = call.count();
  const bool isEmpty = times(times(op.outer, op.inner), op.length) == 0;
  const int64_t span = isEmpty ? 0 : times(op.outer - 1, outerStride) + times(op.length - 1, rowStride) + op.inner;
  return {call.dense(span, dtypes), outerStride, rowStride};
}

// Reads the arguments that all reductions start with.
Reduce readReduction(Call& call) {
  call.stream();
  Reduce op;
  op.reducer = call.choice<Reducer>();
  op.outer = call.count();
  op.length = call.count(op.givesIndices() ? INT32_MAX : kMaxCount);
  op.inner = call.count();
  op.inputs[0] = readSlabs(call, op, Floats::kMask);
  return op;
}

uint32_t tieDTypesFor(DType dtype) { return only(DType::UInt8) | only(wideOf(dtype)); }

}  // namespace

WS_EXPORT_ENUM(Reducer);

WS_EXPORT(reduce) {
  Reduce op = readReduction(call);
  op.repeats = call.count();
  require(op.repeats > 0 && op.outer % op.repeats == 0, "the repeats must divide the slabs");
  op.out = call.dense(op.results(), op.givesIndices() ? only(DType::Int32) : Floats::kMask);
  op.accumulate = call.flag();
  if (op.reducer == Reducer::Mean) op.scale = 1 / (double(op.repeats) * double(op.length));
  if (op.results() > 0) call.submit(op);
}

WS_EXPORT(sumProducts) {
  Reduce op = readReduction(call);
  require(op.reducer == Reducer::Sum, "only a sum takes a factor");
  op.inputs[1] = readSlabs(call, op, only(op.inputs[0].dtype));
  op.out = call.dense(op.results(), Floats::kMask);
  op.accumulate = call.flag();
  if (op.results() > 0) call.submit(op);
}

WS_EXPORT(extreme) {
  Reduce op = readReduction(call);
  require(op.reducer == Reducer::Max || op.reducer == Reducer::Min, "only a max or min has ties");
  op.out = call.dense(op.results(), only(op.inputs[0].dtype));
  op.ties = call.optionalDense(op.results(), tieDTypesFor(op.out.dtype));
  if (op.results() > 0) call.submit(op);
}

WS_EXPORT(extremeBackward) {
  call.stream();
  ExtremeBackward op;
  op.outer = call.count();
  op.length = call.count();
  op.inner = call.count();
  op.gap = call.count();
  require(op.gap == 0 || (op.inner == 1 && op.length >= op.kShortestPaddedRow), "these rows cannot have gaps");
  op.countsTies = call.flag();
  require(!op.countsTies || (op.inner == 1 && op.length <= INT32_MAX), "these rows cannot count their ties");
  const int64_t results = times(op.outer, op.inner), size = times(results, op.length);
  op.x = call.dense(size == 0 ? 0 : size + times(op.outer - 1, op.gap),
                    op.countsTies ? ExtremeBackward::Recounted::kMask : Floats::kMask);
  op.picked = call.dense(results, only(op.x.dtype));
  op.grad = call.dense(results, only(op.x.dtype));
  op.ties = call.optionalDense(results, tieDTypesFor(op.x.dtype));
  op.out = call.dense(size, only(op.x.dtype));
  if (size > 0) call.submit(op);
}

}  // namespace warpstep::binding
