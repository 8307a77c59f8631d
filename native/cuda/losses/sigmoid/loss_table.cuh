// The sigmoid focal loss of every 16-bit logit as a negative, in shared memory. Looking one up takes half as long as
// working it out, for any γ.
#pragma once

#include "core/ops/focal.h"
#include "cuda/kernel/staging.cuh"
#include "cuda/losses/sigmoid/pair_compare.cuh"

namespace warpstep::cuda::sigmoid {

template <class T>
class LossTable {
  // From 128 in size on, the loss in float is the logit itself, or 0. A logit's bits are its index.
  static constexpr float kReach = 128;
  static constexpr int kReachBits = std::is_same_v<T, Half> ? 0x5800 : 0x4300, kSignBit = 0x8000;

 public:
  static constexpr int kBytes = (kSignBit + kReachBits) * sizeof(float);
  // Two logits within reach whose loss is 0, to stand in for what is left out.
  static constexpr uint32_t kLossless = (kSignBit + kReachBits - 1) * kBothHalves;

  // The whole block calls it, and then meets a barrier.
  WS_DEVICE static void fill(const FocalSettings& settings) {
    dispatchOnDevice(settings.gamma.wide == 2, [&](auto squared) {
#pragma unroll 2
      for (int bits = threadIdx.x; bits < kReachBits; bits += blockDim.x) {
        const float size = fabsf(convert<float>(bitCast<T>(uint16_t(bits))));
        losses()[bits] = sigmoidFocalTerm<decltype(squared)::value>(size, true, settings).loss;
        losses()[kSignBit + bits] = sigmoidFocalTerm<decltype(squared)::value>(-size, false, settings).loss;
      }
    });
  }

  // Adds the logits' losses, times kSumScale.
  WS_DEVICE static float sum(const Pack<T>& logits) {
    float sum = 0;
    uint32_t allWithin = UINT32_MAX;
#pragma unroll
    for (const uint32_t pair : logits.words) {
      const uint32_t within = maskOfSmaller(pair, kReachBits * kBothHalves), bits = blend(within, pair, kLossless);
      sum += kSumScale<float> * losses()[bits & UINT16_MAX];
      sum += kSumScale<float> * losses()[bits >> 16];
      allWithin &= within;
    }
    if (allWithin == UINT32_MAX) return sum;
#pragma unroll
    for (int j = 0; j < kPackLength<T>; ++j) {
      const float logit = convert<float>(logits[j]);
      if (!(logit < kReach)) sum += kSumScale<float> * logit;
    }
    return sum;
  }

 private:
  WS_DEVICE static float* losses() { return reinterpret_cast<float*>(dynamicShared()); }
};

}  // namespace warpstep::cuda::sigmoid
