#pragma once

#include <map>

#include "binding/mailbox.h"
#include "core/device.h"

namespace warpstep::binding {

// The same in lib/tensor/view.ts.
constexpr int kSlotCount = 256, kSlotLength = 5 + 2 * 8;

// The addon's state for one Node environment: the main thread, or one worker.
class Environment {
 public:
  explicit Environment(Napi::Env env) : env_(env), mailbox_(env) {}

  Mailbox& mailbox() { return mailbox_; }
  // Made on first use.
  Device& device(int index);

  double add(std::shared_ptr<Object> object);
  void release(double handle);
  // Keeps a weak reference to the handle's owner. Unlike a finalizer or a WeakRef, it shows in the middle of
  // synchronous code that the owner has been collected.
  void watchOwner(double handle, Napi::Object owner, int64_t weight);
  // Releases the handles whose owners have been collected, and returns the sum of their weights.
  int64_t releaseCollected();
  template <class T>
  T& get(double handle) {
    auto* object = dynamic_cast<T*>(find(handle).object.get());
    require(object != nullptr, "the handle names another kind of object");
    return *object;
  }

  // JavaScript describes views in the slots of one shared array, which costs far less than passing objects.
  Napi::Float64Array createSlots();
  // Looked up for each call, since JavaScript could have detached the array.
  const double* slots();
  void setErrorFactory(Napi::Function makeError) { makeError_ = Napi::Persistent(makeError); }
  Napi::Value toJs(const Error& error);

  // Lets the garbage collector feel a new high-water mark of tensor memory, without a cost in a steady loop.
  void noteAllocation();
  // Stops queued work, waits for what has started, and frees everything.
  void shutDown();

 private:
  struct Entry {
    std::shared_ptr<Object> object;
    Napi::ObjectReference owner{};
    int64_t weight = 0;
  };

  Entry& find(double handle);
  size_t allocatedBytes() const;
  void reportBytes(size_t bytes);

  Napi::Env env_;
  Mailbox mailbox_;
  std::map<int, std::unique_ptr<Device>> devices_;
  std::unordered_map<uint64_t, Entry> objects_;
  uint64_t lastHandle_ = 0;
  size_t reportedBytes_ = 0;
  Napi::FunctionReference makeError_;
  Napi::Reference<Napi::ArrayBuffer> slots_;
};

}  // namespace warpstep::binding
