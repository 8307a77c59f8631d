// What kernels are handed: plain values that point into device memory.
#pragma once

#include "math/dtype.h"

namespace warpstep {

// Contiguous elements, aligned to their own size only. `data` is null for an operand that was left out.
struct Dense {
  void* data = nullptr;
  DType dtype = DType::Float32;

  template <class T>
  WS_INLINE T* as() const {
    return static_cast<T*>(data);
  }
  WS_INLINE Dense from(int64_t index) const { return {as<char>() + index * sizeOf(dtype), dtype}; }
  WS_INLINE explicit operator bool() const { return data != nullptr; }
};

// A number from the host, or one element of any of the Numbers that is read when the kernel runs.
struct Scalar {
  Dense element;
  double value = 0;

  template <class T>
  WS_INLINE T get() const {
    return element ? Numbers::load<T>(element.data, element.dtype, 0) : T(value);
  }
};

constexpr int kMaxRank = 8;

struct Strided : Dense {
  bool conjugated = false;
  bool negated = false;
  int rank = 0;
  int64_t shape[kMaxRank] = {};
  int64_t strides[kMaxRank] = {};  // in elements, never negative
};

}  // namespace warpstep
