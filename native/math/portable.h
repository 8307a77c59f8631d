// Lets one definition serve both the host compiler and nvcc.
#pragma once

#include <math.h>

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define WS_INLINE __host__ __device__ __forceinline__
#else
#define WS_INLINE inline __attribute__((always_inline))
#endif

namespace warpstep {

template <class To, class From>
WS_INLINE To bitCast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

WS_INLINE constexpr int64_t divideUp(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
WS_INLINE constexpr int64_t roundUp(int64_t value, int64_t multiple) { return divideUp(value, multiple) * multiple; }

template <class W>
WS_INLINE W finiteOr(W value, W otherwise = 0) {
  return fabs(value) < W(INFINITY) ? value : otherwise;
}

}  // namespace warpstep
