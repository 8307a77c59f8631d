#pragma once

#include <napi.h>

#include <functional>
#include <memory>
#include <mutex>
#include <unordered_map>

namespace warpstep::binding {

// Brings the completion of work on other threads back to the JavaScript thread, without using libuv's pool.
class Mailbox {
 public:
  explicit Mailbox(Napi::Env env);
  ~Mailbox() { close(); }

  // `callback` runs on the JavaScript thread once the last copy of the ticket has been dropped, on any thread.
  std::shared_ptr<void> ticket(std::function<void()> callback, bool keepsProcessAlive);
  // Drops the callbacks that have not run.
  void close();

 private:
  struct Pending {
    std::function<void()> callback;
    bool keepsProcessAlive;
  };
  struct Channel {
    std::mutex mutex;
    napi_threadsafe_function function = nullptr;
  };
  void deliver(uintptr_t id);

  Napi::Env env_;
  std::shared_ptr<Channel> channel_ = std::make_shared<Channel>();
  std::unordered_map<uintptr_t, Pending> pending_;
  uintptr_t lastId_ = 0;
  int awaited_ = 0;
};

}  // namespace warpstep::binding
