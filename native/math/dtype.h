// Dtype tags, and access to elements whose dtype is known only at run time.
#pragma once

#include "math/named_enum.h"
#include "math/number.h"

namespace warpstep {

WS_NAMED_ENUM(DType, Float64, Float32, Float16, BFloat16, Float8E5M2, Int64, Int32, Int16, Int8, UInt8, Bool, Complex64,
              Float8E4M3, UInt16, UInt32, UInt64)
constexpr int kDTypeCount = kMemberCount<DType>;

// clang-format off
#define WS_EACH_DTYPE(X)                                                                                      \
  X(Float64, double) X(Float32, float) X(Float16, Half) X(BFloat16, BFloat16) X(Float8E5M2, E5M2)             \
  X(Int64, int64_t) X(Int32, int32_t) X(Int16, int16_t) X(Int8, int8_t) X(UInt8, uint8_t) X(Bool, Bool)       \
  X(Complex64, Complex64) X(Float8E4M3, E4M3) X(UInt16, uint16_t) X(UInt32, uint32_t) X(UInt64, uint64_t)
// clang-format on

template <class T>
WS_INLINE constexpr DType dtypeOf() {
#define WS_CASE(tag, Type) \
  if (std::is_same_v<T, Type>) return DType::tag;
  WS_EACH_DTYPE(WS_CASE)
#undef WS_CASE
  return DType(kDTypeCount);
}

WS_INLINE constexpr int sizeOf(DType dtype) {
#define WS_CASE(tag, Type) \
  if (dtype == DType::tag) return sizeof(Type);
  WS_EACH_DTYPE(WS_CASE)
#undef WS_CASE
  return 0;
}

// The dtype of Wide<T>.
constexpr DType wideOf(DType dtype) { return dtype == DType::Float64 ? dtype : DType::Float32; }

// A set of element types, to check a dtype against, dispatch on, or load and store through.
template <class... Types>
struct TypeList {
  static constexpr uint32_t kMask = ((1u << int(dtypeOf<Types>())) | ...);

  static constexpr bool has(DType dtype) { return kMask >> int(dtype) & 1; }

  // Element `index` of an array of `dtype`, which must be in the list.
  template <class To>
  WS_INLINE static To load(const void* data, DType dtype, int64_t index) {
    To value{};
    (void)((dtype == dtypeOf<Types>() && (value = convert<To>(static_cast<const Types*>(data)[index]), true)) || ...);
    return value;
  }

  template <class From>
  WS_INLINE static void store(void* data, DType dtype, int64_t index, From value) {
    (void)((dtype == dtypeOf<Types>() && (static_cast<Types*>(data)[index] = convert<Types>(value), true)) || ...);
  }
};

using Floats = TypeList<float, Half, BFloat16, double>;
using NarrowFloats = TypeList<float, Half, BFloat16>;
using WideFloats = TypeList<float, double>;
using Integers = TypeList<int32_t, int64_t, uint8_t, int16_t, int8_t>;
using Numbers = TypeList<float, Half, BFloat16, double, int32_t, int64_t, uint8_t, int16_t, int8_t>;
using AnyType = TypeList<float, Half, BFloat16, double, E5M2, int32_t, int64_t, uint8_t, int16_t, int8_t, Bool,
                         Complex64, E4M3, uint16_t, uint32_t, uint64_t>;

}  // namespace warpstep
