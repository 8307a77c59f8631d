// Turns run-time tags into template arguments.
#pragma once

#include "core/error.h"
#include "math/dtype.h"

namespace warpstep {

template <class T>
struct Tag {
  using type = T;
};
#define WS_TYPE(tag) typename decltype(tag)::type

// dispatch(Floats{}, dtype, [&](auto tag) { using T = WS_TYPE(tag); ... });
template <class... Types, class Fn>
void dispatch(TypeList<Types...>, DType dtype, Fn&& fn) {
  require(((dtype == dtypeOf<Types>() && (fn(Tag<Types>{}), true)) || ...), "unsupported dtype");
}

// dispatchFlag(flag, [&](auto flag) { kernel<decltype(flag)::value>(...); });
template <class Fn>
void dispatchFlag(bool flag, Fn&& fn) {
  if (flag)
    fn(std::true_type{});
  else
    fn(std::false_type{});
}

// An integer type of the given width, for ops that only move bits.
template <class Fn>
void dispatchWidth(int bytes, Fn&& fn) {
  if (bytes == 1)
    fn(Tag<uint8_t>{});
  else if (bytes == 2)
    fn(Tag<int16_t>{});
  else if (bytes == 4)
    fn(Tag<int32_t>{});
  else
    fn(Tag<int64_t>{});
}

}  // namespace warpstep
