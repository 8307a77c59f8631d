// Enums that cross to TypeScript, which looks their codes up by name in a table that the addon exports.
#pragma once

#include <cstdint>

// Declares an enum whose members count from 0. WS_EXPORT_ENUM in binding/call.h puts it in the table.
#define WS_NAMED_ENUM(Name, ...)             \
  enum class Name : uint8_t { __VA_ARGS__ }; \
  constexpr const char* memberNames(Name) { return #__VA_ARGS__; }

namespace warpstep {

template <class Enum>
constexpr int kMemberCount = [] {
  int count = 1;
  for (const char* letter = memberNames(Enum{}); *letter; ++letter) count += *letter == ',';
  return count;
}();

}  // namespace warpstep
