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

// For integers under 2^14, whose bits are ordinary float16 numbers.
WS_DEVICE void findUnequal(uint32_t a, uint32_t b, bool* unequal) { WS_COMPARE_PAIR("ne.f16x2", unequal, a, b) }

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
