// Compares our declarations with NVIDIA's. Ours use void* for handles and int for enums, so types are compared by how
// they are passed.
#pragma once

#include <cstddef>
#include <tuple>
#include <type_traits>

namespace warpstep::cuda {}
using namespace warpstep::cuda;

enum class Passed { Nothing, Pointer, Integer, Floating, Struct };

template <class T>
constexpr std::tuple<Passed, size_t> passing() {
  if constexpr (std::is_void_v<T>)
    return {Passed::Nothing, 0};
  else if constexpr (std::is_pointer_v<T>)
    return {Passed::Pointer, sizeof(T)};
  else if constexpr (std::is_class_v<T>)
    return {Passed::Struct, sizeof(T)};
  else
    return {std::is_floating_point_v<T> ? Passed::Floating : Passed::Integer, sizeof(T)};
}

template <class T>
constexpr bool kIsNumber = std::is_arithmetic_v<T> || std::is_enum_v<T>;

// Where both sides point to numbers, the library must write as many bytes as we have.
template <class Ours, class Theirs>
constexpr bool passedAlike() {
  using OurTarget = std::remove_pointer_t<Ours>;
  using TheirTarget = std::remove_pointer_t<Theirs>;
  if constexpr (kIsNumber<OurTarget> && kIsNumber<TheirTarget>) {
    if (passing<OurTarget>() != passing<TheirTarget>()) return false;
  }
  return passing<Ours>() == passing<Theirs>();
}

template <class OurResult, class... Ours, class TheirResult, class... Theirs>
constexpr bool calledAlike(OurResult (*)(Ours...), TheirResult (*)(Theirs...)) {
  if constexpr (sizeof...(Ours) != sizeof...(Theirs))
    return false;
  else
    return (passedAlike<OurResult, TheirResult>() && ... && passedAlike<Ours, Theirs>());
}

#define SAME(ours, theirs) static_assert((long long)(ours) == (long long)(theirs), #ours " is not " #theirs)

#define SAME_CALL(ours, theirs) \
  static_assert(calledAlike(decltype(ours){}, decltype(&theirs){}), #ours " is not called like " #theirs)

#define SAME_FIELD(Ours, ours, Theirs, theirs)                                                                    \
  static_assert(offsetof(Ours, ours) == offsetof(Theirs, theirs) && sizeof(Ours::ours) == sizeof(Theirs::theirs), \
                #Ours "::" #ours " does not lie where " #Theirs "::" #theirs " does")
