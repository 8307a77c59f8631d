// Global memory to shared without passing through registers. Before sm_80 the same calls copy synchronously.
#pragma once

#include <cuda_pipeline.h>

#include "cuda/kernel/pack.cuh"

namespace warpstep::cuda {

WS_DEVICE uint4* dynamicShared() {
  extern __shared__ uint4 packs[];
  return packs;
}

// How many packs of shared memory `startStaging` may need for so many bytes.
WS_INLINE constexpr int stagedPacks(int64_t bytes) { return int(divideUp(bytes, kPackBytes)) + 1; }

// `threads` threads start to copy the aligned packs that cover the bytes. Returns where the first byte will be.
WS_DEVICE char* startStaging(uint4* into, const void* from, int bytes, int thread, int threads) {
  const int lead = int(reinterpret_cast<uintptr_t>(from) % kPackBytes);
  const char* base = static_cast<const char*>(from) - lead;
  char* target = reinterpret_cast<char*>(into);
  const int end = lead + bytes, step = threads * kPackBytes, first = (thread - packsIntoLine(base)) * kPackBytes;
  if (first >= 0 && first < end) __pipeline_memcpy_async(target + first, base + first, kPackBytes);
  // Copies in a row share their set-up, which costs more than they do.
  constexpr int kUnroll = 3;
  int at = first + step;
  const char* source = base + at;
#pragma unroll 1
  for (; at + (kUnroll - 1) * step < end; at += kUnroll * step, source += kUnroll * step) {
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) __pipeline_memcpy_async(target + at + i * step, source + i * step, kPackBytes);
  }
#pragma unroll
  for (int i = 0; i < kUnroll - 1; ++i) {
    if (at + i * step < end) __pipeline_memcpy_async(target + at + i * step, source + i * step, kPackBytes);
  }
  return target + lead;
}

// Waits for this thread's copies; the others' take a barrier as well.
WS_DEVICE void finishStaging() {
  __pipeline_commit();
  __pipeline_wait_prior(0);
}

}  // namespace warpstep::cuda
