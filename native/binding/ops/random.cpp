#include "core/ops/random.h"

#include "binding/call.h"

namespace warpstep::binding {

WS_EXPORT(randn) {
  call.stream();
  const int64_t count = call.count();
  const RandomNormal op{count, call.dense(count, Floats::kMask), call.address(), call.number()};
  if (count > 0) call.submit(op);
}

}  // namespace warpstep::binding
