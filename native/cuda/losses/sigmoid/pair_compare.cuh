// Comparisons of the two 16-bit numbers in a word, by one instruction.
#pragma once

#include "cuda/kernel/pack.cuh"

namespace warpstep::cuda::sigmoid {

// The assembler keeps the two results in predicates, and drops the selects.
#define WS_COMPARE_PAIR(comparison, results, a, b)                                                          \
  {                                                                                                         \
    int low, high;                                                                                          \
    asm("{ .reg .pred p, q; setp." comparison " p|q, %2, %3; selp.s32 %0, 1, 0, p; selp.s32 %1, 1, 0, q; }" \
        : "=r"(low), "=r"(high)                                                                             \
        : "r"(a), "r"(b));                                                                                  \
    (results)[0] = low != 0, (results)[1] = high != 0;                                                      \
  }

constexpr uint32_t kBothHalves = 0x10001;

// These set all the bits of each half that passes. Comparing as float16 serves integers under 2^14, and sizes of
// bfloat16 against one whose bits are a finite float16.
WS_DEVICE uint32_t maskOfEqual(uint32_t a, uint32_t b) {
  asm("set.eq.u32.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
WS_DEVICE uint32_t maskOfSmaller(uint32_t a, uint32_t size) {
  asm("{ .reg .b32 t; abs.f16x2 t, %0; set.lt.u32.f16x2 %0, t, %1; }" : "+r"(a) : "r"(size));
  return a;
}

// In PTX, or the compiler makes several instructions of it.
WS_DEVICE uint32_t blend(uint32_t mask, uint32_t ifSet, uint32_t otherwise) {
  asm("lop3.b32 %0, %0, %1, %2, 0xca;" : "+r"(mask) : "r"(ifSet), "r"(otherwise));
  return mask;
}

template <class T, int N>
WS_DEVICE void findAboveZero(const Pack<T, N>& pack, bool (&above)[N]) {
#pragma unroll
  for (int j = 0; j < N; j += 2) {
    if constexpr (std::is_same_v<T, Half>) WS_COMPARE_PAIR("gt.f16x2", above + j, pack.words[j / 2], 0)
#if __CUDA_ARCH__ >= 900
    else if constexpr (std::is_same_v<T, BFloat16>)
      WS_COMPARE_PAIR("gt.bf16x2", above + j, pack.words[j / 2], 0)
#endif
    else
      above[j] = convert<float>(pack[j]) > 0, above[j + 1] = convert<float>(pack[j + 1]) > 0;
  }
}

#undef WS_COMPARE_PAIR

}  // namespace warpstep::cuda::sigmoid
