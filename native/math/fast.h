// Elementary functions for inner loops. In float they use the GPU's one-instruction forms, good to a few ulps.
#pragma once

#include <cfloat>

#include "math/portable.h"

namespace warpstep::fast {

template <class W>
constexpr W kLargest = sizeof(W) == sizeof(float) ? W(FLT_MAX) : W(DBL_MAX);

WS_INLINE double exp(double x) { return ::exp(x); }
WS_INLINE double log(double x) { return ::log(x); }
WS_INLINE double pow(double x, double y) { return ::pow(x, y); }
WS_INLINE double reciprocal(double x) { return 1 / x; }
WS_INLINE double log1pUnit(double x) { return ::log1p(x); }
// Clamps to [0, 1], and turns NaN into 0.
WS_INLINE double saturate(double x) { return fmin(fmax(x, 0.), 1.); }

#ifdef __CUDA_ARCH__
WS_INLINE float exp(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x * 1.44269504f));
  return result;
}
// Accurate in absolute terms only, so not for x near 1.
WS_INLINE float log(float x) {
  float result;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result * 0.693147181f;
}
WS_INLINE float pow(float x, float y) { return __powf(x, y); }
WS_INLINE float reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}
// Costs nothing after a multiply-add.
WS_INLINE float saturate(float x) { return __saturatef(x); }
#else
WS_INLINE float exp(float x) { return expf(x); }
WS_INLINE float log(float x) { return logf(x); }
WS_INLINE float pow(float x, float y) { return powf(x, y); }
WS_INLINE float reciprocal(float x) { return 1 / x; }
WS_INLINE float saturate(float x) { return x > 0 ? (x < 1 ? x : 1) : 0; }
#endif

// log(1 + x) for x in [0, 1]: a minimax polynomial whose relative error stays under 2.2e-7 right down to 0.
WS_INLINE float log1pUnit(float x) {
  float sum = -0.00877881734f;
  sum = sum * x + 0.0449861591f;
  sum = sum * x - 0.109022249f;
  sum = sum * x + 0.178471634f;
  sum = sum * x - 0.245368507f;
  sum = sum * x + 0.332840613f;
  sum = sum * x - 0.499981802f;
  return (sum * x + 1) * x;
}

}  // namespace warpstep::fast
