#include "core/ops/copy.h"

#include "binding/call.h"

namespace warpstep::binding {

WS_EXPORT(copy) {
  call.stream();
  const Strided destination = call.destination(AnyType::kMask);
  call.submit(Copy{destination, call.source(AnyType::kMask, destination)});
}

WS_EXPORT(concat) {
  call.stream();
  Concat op{call.destination(AnyType::kMask), int(call.count(kMaxRank - 1)), {}};
  const Strided& whole = op.destination;
  require(op.dim < whole.rank, "the dim is out of range");
  op.parts.reserve(Concat::kMostParts);
  int64_t extent = 0;
  while (!call.skipAbsent()) {
    require(op.parts.size() < Concat::kMostParts, "too many parts");
    const Strided& part = op.parts.emplace_back(call.source(AnyType::kMask));
    bool fits = part.rank == whole.rank;
    for (int dim = 0; dim < whole.rank; ++dim) fits &= dim == op.dim || part.shape[dim] == whole.shape[dim];
    require(fits, "the shapes differ");
    extent += part.shape[op.dim];
  }
  require(extent == whole.shape[op.dim], "the parts do not fill the destination");
  call.submit(op);
}

WS_EXPORT(fill) {
  call.stream();
  call.submit(Fill{call.destination(AnyType::kMask), call.number()});
}

}  // namespace warpstep::binding
