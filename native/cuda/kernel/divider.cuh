#pragma once

#include "cuda/kernel/launch.cuh"

namespace warpstep::cuda {

// Division by a constant as a multiplication (Granlund and Montgomery), for values with the top bit clear.
template <class Int>
struct Divider {
  using Unsigned = std::make_unsigned_t<Int>;
  Int divisor = 1;
  Unsigned multiplier = 1;
  int shift = 0;

  Divider() = default;
  explicit Divider(int64_t by) : divisor(Int(by)) {
    while ((uint64_t(1) << shift) < uint64_t(by)) ++shift;
    multiplier = Unsigned(((unsigned __int128)((uint64_t(1) << shift) - by) << 8 * sizeof(Int)) / by + 1);
  }

  struct Result {
    Int quotient, remainder;
  };
  WS_DEVICE Result operator()(Int value) const {
    Unsigned high;
    if constexpr (sizeof(Int) == 4)
      high = __umulhi(value, multiplier);
    else
      high = __umul64hi(value, multiplier);
    const Int quotient = Int((high + Unsigned(value)) >> shift);
    return {quotient, value - quotient * divisor};
  }
};

}  // namespace warpstep::cuda
