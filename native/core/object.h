#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

namespace warpstep {

// Unique in the process, from 1.
inline uint64_t nextId() {
  static std::atomic<uint64_t> last{0};
  return ++last;
}

// Anything JavaScript holds by handle. Objects are made, used and destroyed on their environment's thread only: work
// queued on a stream captures raw pointers and plain values, never an Object.
class Object : public std::enable_shared_from_this<Object> {
 public:
  Object() = default;
  Object(const Object&) = delete;
  Object& operator=(const Object&) = delete;
  virtual ~Object() = default;

  // JavaScript gave up its handle, or the environment is ending. Other objects may still refer to this one.
  virtual void close() {}
};

template <class T>
std::shared_ptr<T> share(T& object) {
  return {object.shared_from_this(), &object};
}

}  // namespace warpstep
