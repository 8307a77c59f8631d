#include "core/ops/elementwise.h"

#include "binding/call.h"

namespace warpstep::binding {

WS_EXPORT_ENUM(Arithmetic);

WS_EXPORT(elementwise) {
  call.stream();
  Elementwise op{call.choice<Arithmetic>(), call.destination(Numbers::kMask), {}, {}, {}};
  op.a = call.source(Numbers::kMask, op.out);
  if (!call.skipAbsent()) op.b = call.source(Numbers::kMask, op.out);
  op.scalar = call.scalar();
  require(Floats::has(op.out.dtype) || std::abs(op.scalar.value) <= double(kMaxCount), "the scalar is out of range");
  call.submit(op);
}

}  // namespace warpstep::binding
