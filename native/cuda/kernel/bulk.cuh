// Copies of whole aligned packs between global and shared memory by Hopper's copy engine (TMA). A copy of any length
// costs one thread a few instructions.
#pragma once

#include "cuda/kernel/pack.cuh"

#if __CUDA_ARCH__ >= 900
#define WS_HAS_BULK_COPIES

namespace warpstep::cuda {

WS_DEVICE unsigned sharedAddress(const void* pointer) { return unsigned(__cvta_generic_to_shared(pointer)); }

// A thread that has used shared memory calls this, and then meets a barrier, before a bulk copy touches that memory.
WS_DEVICE void yieldSharedToBulkCopies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Batches of copies into shared memory, which any threads start and the whole block waits for.
class BulkLoads {
 public:
  // The whole block constructs it, once.
  WS_DEVICE BulkLoads() {
    __shared__ uint64_t barrier;
    barrier_ = sharedAddress(&barrier);
    if (threadIdx.x == 0)
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier_), "r"(blockDim.x) : "memory");
    yieldSharedToBulkCopies();
    __syncthreads();
  }

  // Starts to copy the packs that cover the bytes.
  WS_DEVICE void start(uint4* into, const void* from, int bytes) const {
    const int lead = int(reinterpret_cast<uintptr_t>(from) % kPackBytes);
    const int covered = (lead + bytes + kPackBytes - 1) & -kPackBytes;
    asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(barrier_), "r"(covered) : "memory");
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                     sharedAddress(into)),
                 "l"(static_cast<const char*>(from) - lead), "r"(covered), "r"(barrier_)
                 : "memory");
  }

  // Every thread calls it, after its last `start` of the batch.
  WS_DEVICE void finish() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier_) : "memory");
    unsigned done;
    do {
      asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2, %3; selp.u32 %0, 1, 0, p; }"
                   : "=r"(done)
                   : "r"(barrier_), "r"(parity_), "n"(kLongestSleepNanoseconds)
                   : "memory");
    } while (!done);
    parity_ ^= 1;
  }

 private:
  static constexpr int kLongestSleepNanoseconds = 100'000;
  unsigned barrier_, parity_ = 0;
};

WS_DEVICE void startBulkStore(void* to, const void* from, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(sharedAddress(from)),
               "r"(bytes)
               : "memory");
}

// Waits until this thread's stores have read their shared memory.
WS_DEVICE void finishBulkStores() {
  asm volatile("cp.async.bulk.commit_group;");
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

}  // namespace warpstep::cuda

#endif
