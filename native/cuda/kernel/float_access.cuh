// Two ways in which a thread moves 4 elements of arrays whose float dtypes are known only at run time. The first
// element is at `at`, with `left` elements from there to the end. Loads take dtypes of 16 or 32 bits.
#pragma once

#include <array>

#include "cuda/kernel/float_pack.cuh"

namespace warpstep::cuda {

constexpr int kAtOnce = 4;

// Neighbouring elements, as an aligned pack. With EvictFirst, the caches drop them before anything else.
template <bool EvictFirst>
struct Packed {
  using Raw = FloatPack<kAtOnce>;
  static constexpr int kThreadStride = kAtOnce;
  int64_t at;
  int left;

  WS_DEVICE Raw load(void* array, DType dtype) const {
    const auto read = [&](const auto* from) { return EvictFirst ? __ldcs(from) : *from; };
    if (dtype == DType::Float32) return bitCast<Raw>(read(packIn<uint4>(array)));
    const uint2 words = read(packIn<uint2>(array));
    return {{words.x, words.y}};
  }
  WS_DEVICE static void widen(const Raw& raw, DType dtype, float (&values)[kAtOnce]) { raw.widen(dtype, values); }
  WS_DEVICE void store(void* array, DType dtype, const float (&values)[kAtOnce]) const {
    const auto write = [&](auto zero) {
      using T = decltype(zero);
      const auto pack = Pack<T, kAtOnce>::of(values);
      using Bits = RawBits<sizeof(pack)>;
      if (EvictFirst)
        __stcs(packIn<Bits>(array), bitCast<Bits>(pack));
      else
        pack.store(inGlobalMemory<T>(array) + at);
    };
    FloatPack<1>::forType(dtype, write);
  }
  WS_DEVICE bool has(int) const { return true; }

 private:
  template <class Bits>
  WS_DEVICE Bits* packIn(void* array) const {
    return reinterpret_cast<Bits*>(inGlobalMemory<char>(array) + at * (sizeof(Bits) / kAtOnce));
  }
};

// Elements that lie a block apart and move one by one, which is coalesced at any alignment.
template <int Threads>
struct Spread {
  using Raw = std::array<FloatPack<1>, kAtOnce>;
  static constexpr int kThreadStride = 1;
  int64_t at;
  int left;

  WS_DEVICE Raw load(void* array, DType dtype) const {
    Raw raw{};
    forEach(dtype == DType::Float32 ? dtype : DType::Float16, [&](int j, DType known) {
      if (has(j)) raw[j] = FloatPack<1>::load(inGlobalMemory<void>(array), known, at + j * Threads);
    });
    return raw;
  }
  WS_DEVICE static void widen(const Raw& raw, DType dtype, float (&values)[kAtOnce]) {
    forEach(dtype, [&](int j, DType known) {
      float one[1];
      raw[j].widen(known, one);
      values[j] = one[0];
    });
  }
  WS_DEVICE void store(void* array, DType dtype, const float (&values)[kAtOnce]) const {
    forEach(dtype, [&](int j, DType known) {
      if (has(j)) FloatPack<1>::store(inGlobalMemory<void>(array), known, at + j * Threads, {values[j]});
    });
  }
  WS_DEVICE bool has(int j) const { return j * Threads < left; }

 private:
  // Tests the dtype once for all the elements.
  template <class Visit>
  WS_DEVICE static void forEach(DType dtype, Visit visit) {
    FloatPack<1>::forType(dtype, [&](auto zero) {
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j) visit(j, dtypeOf<decltype(zero)>());
    });
  }
};

}  // namespace warpstep::cuda
