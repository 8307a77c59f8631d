#pragma once

#include <algorithm>

#include "core/dispatch.h"

#include "cuda/runtime/kernel_address.h"
#include "cuda/runtime/stream.h"

#define WS_DEVICE __device__ __forceinline__

namespace warpstep::cuda {

constexpr int kWarp = 32;
constexpr int kBlock = 256;
constexpr int kDefaultSharedBytes = 48 * 1024;

// For __launch_bounds__: as many of `wanted` blocks as a multiprocessor can hold, which on sm_75 is 1024 threads.
constexpr int blocksAtOnce(int wanted, [[maybe_unused]] int threads) {
#if __CUDA_ARCH__ == 750
  return std::min(wanted, 1024 / threads);
#else
  return wanted;
#endif
}

struct Grid {
  int64_t blocks;
  int threads = kBlock;
  int sharedBytes = 0;
  // Not for a grid that counts on all its blocks fitting at once: beside an earlier kernel, a multiprocessor may keep
  // that kernel's smaller share of shared memory.
  bool mayStartEarly = true;
};

// Every kernel starts with this. From Hopper on, a kernel's blocks may take their places while the kernel before it is
// still finishing, which hides the gap between the two; here they wait for its results, and let the next one line up.
WS_DEVICE void awaitEarlierKernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

template <class... Parameters, class... Arguments>
void launch(Stream& stream, void (*kernel)(Parameters...), Grid grid, const Arguments&... arguments) {
  if (grid.blocks == 0) return;
  require(grid.blocks <= INT32_MAX, "the tensor is too large for one launch");
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{dim3(unsigned(grid.blocks)),
                                  dim3(grid.threads),
                                  size_t(grid.sharedBytes),
                                  stream.handle(),
                                  &overlap,
                                  stream.properties().overlapsLaunches && grid.mayStartEarly};
  check(tryLaunch(config, kernel, arguments...));
}

// Enough for the shared memory that a block's reductions declare.
constexpr int kUsualStaticSharedBytes = 4096;

inline int mostDynamicSharedBytes(const Stream& stream, int staticBytes = kUsualStaticSharedBytes) {
  return stream.properties().sharedBytesPerBlock - staticBytes;
}

// A kernel's limit is always raised to the same value, since threads that launch it at the same time share it.
inline void allowSharedBytes(const Stream& stream, KernelAddress kernel, int bytes,
                             int staticBytes = kUsualStaticSharedBytes) {
  if (bytes + staticBytes <= kDefaultSharedBytes) return;
  const int most = mostDynamicSharedBytes(stream, staticBytes);
  check(kernel.setAttribute(cudaFuncAttributeMaxDynamicSharedMemorySize, most));
}

// Compiles `fn` for both values of a flag, so that neither version tests it.
template <class Fn>
WS_DEVICE void dispatchOnDevice(bool flag, Fn fn) {
  if (flag)
    fn(std::true_type{});
  else
    fn(std::false_type{});
}

// For a grid-stride loop: no more than `perMultiprocessor` blocks for each, and at least one.
inline int64_t cappedBlocks(const Stream& stream, int64_t wanted, int perMultiprocessor) {
  return std::clamp<int64_t>(wanted, 1, int64_t(stream.properties().multiprocessors) * perMultiprocessor);
}

inline int powerOfTwoAtLeast(int64_t wanted, int lowest, int highest) {
  int power = lowest;
  while (power < wanted && power < highest) power *= 2;
  return power;
}

}  // namespace warpstep::cuda
