#pragma once

#include "cuda/kernel/pack.cuh"

namespace warpstep::cuda {

// An aligned pack of a float dtype of up to 32 bits that is known only at run time. Loading and widening are apart so
// that a thread can have the loads of several arrays in flight.
template <int N>
struct FloatPack {
  uint32_t words[N];

  WS_DEVICE static FloatPack load(const void* array, DType dtype, int64_t first) {
    FloatPack raw{};
    const auto take = [&](auto zero) {
      using Bits = decltype(zero);
      const auto pack = Pack<Bits, N>::load(static_cast<const Bits*>(array) + first);
#pragma unroll
      for (int i = 0; i < pack.kWords; ++i) raw.words[i] = pack.words[i];
    };
    if (dtype == DType::Float32)
      take(uint32_t{});
    else if (dtype == DType::Float8E5M2)
      take(uint8_t{});
    else
      take(uint16_t{});
    return raw;
  }

  WS_DEVICE void widen(DType dtype, float (&values)[N]) const {
    forType(dtype, [&](auto zero) {
      Pack<decltype(zero), N> pack;
#pragma unroll
      for (int i = 0; i < pack.kWords; ++i) pack.words[i] = words[i];
      pack.widen(values);
    });
  }

  WS_DEVICE static void store(void* array, DType dtype, int64_t first, const float (&values)[N]) {
    forType(dtype,
            [&](auto zero) { Pack<decltype(zero), N>::of(values).store(static_cast<decltype(zero)*>(array) + first); });
  }

  WS_INLINE static bool holds(DType dtype) { return dtype >= DType::Float32 && dtype <= DType::Float8E5M2; }

  // Calls `fn` with a value of the dtype.
  template <class Fn>
  WS_DEVICE static void forType(DType dtype, Fn fn) {
    if (dtype == DType::Float32)
      fn(float{});
    else if (dtype == DType::Float16)
      fn(Half{});
    else if (dtype == DType::BFloat16)
      fn(BFloat16{});
    else
      fn(E5M2{});
  }
};

}  // namespace warpstep::cuda
