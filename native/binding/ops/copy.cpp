#include "core/ops/copy.h"

#include "binding/call.h"

namespace warpstep::binding {

WS_EXPORT(copy) {
  call.stream();
  const Strided destination = call.destination(AnyType::kMask);
  call.submit(Copy{destination, call.source(AnyType::kMask, destination)});
}

WS_EXPORT(fill) {
  call.stream();
  call.submit(Fill{call.destination(AnyType::kMask), call.number()});
}

}  // namespace warpstep::binding
