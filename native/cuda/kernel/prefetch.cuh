#pragma once

#include "cuda/kernel/pack.cuh"

namespace warpstep::cuda {

#if __CUDA_ARCH__ >= 900
constexpr bool kHasBulkPrefetch = true;
#else
constexpr bool kHasBulkPrefetch = false;
#endif

WS_DEVICE void prefetchToL1(const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }
WS_DEVICE void prefetchToL2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Asks L2 for the aligned packs that cover the bytes, with one instruction. Before sm_90 it does nothing.
WS_DEVICE void prefetchToL2([[maybe_unused]] const void* from, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  const int lead = int(reinterpret_cast<uintptr_t>(from) % kPackBytes);
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(static_cast<const char*>(from) - lead),
               "r"((lead + bytes + kPackBytes - 1) & -kPackBytes));
#endif
}

}  // namespace warpstep::cuda
