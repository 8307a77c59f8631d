#pragma once

#include <stdexcept>
#include <string>

namespace warpstep {

// Becomes a WarpstepError with the same code. `code` is a string literal.
class Error : public std::runtime_error {
 public:
  Error(const char* code, const std::string& message) : std::runtime_error(message), code_(code) {}
  const char* code() const { return code_; }

 private:
  const char* code_;
};

inline void require(bool condition, const char* message) {
  if (!condition) throw Error("ERR_INVALID_ARGUMENT", message);
}

// The exception being handled, as an Error.
Error currentError();

// For destructors, where a failure has nowhere to go. A broken device reports itself at the next call.
template <class Fn>
void ignoringErrors(Fn&& fn) noexcept {
  try {
    fn();
  } catch (const std::exception&) {
  }
}

}  // namespace warpstep
