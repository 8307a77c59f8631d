#include "binding/mailbox.h"

#include "core/error.h"

namespace warpstep::binding {

Mailbox::Mailbox(Napi::Env env) : env_(env) {
  const napi_threadsafe_function_call_js receive = [](napi_env liveEnv, napi_value, void* self, void* id) {
    if (liveEnv) static_cast<Mailbox*>(self)->deliver(reinterpret_cast<uintptr_t>(id));
  };
  const napi_status status =
      napi_create_threadsafe_function(env, nullptr, nullptr, Napi::String::New(env, "warpstep"), 0, 1, nullptr, nullptr,
                                      this, receive, &channel_->function);
  if (status != napi_ok) throw Napi::Error::New(env);
  napi_unref_threadsafe_function(env, channel_->function);
}

std::shared_ptr<void> Mailbox::ticket(std::function<void()> callback, bool keepsProcessAlive) {
  const uintptr_t id = ++lastId_;
  pending_.emplace(id, Pending{std::move(callback), keepsProcessAlive});
  if (keepsProcessAlive && awaited_++ == 0) napi_ref_threadsafe_function(env_, channel_->function);
  const auto post = [channel = channel_](void* posted) {
    std::lock_guard lock(channel->mutex);
    if (channel->function) napi_call_threadsafe_function(channel->function, posted, napi_tsfn_nonblocking);
  };
  return {reinterpret_cast<void*>(id), post};
}

void Mailbox::deliver(uintptr_t id) {
  auto entry = pending_.extract(id);
  if (!entry) return;
  if (entry.mapped().keepsProcessAlive && --awaited_ == 0) napi_unref_threadsafe_function(env_, channel_->function);
  // JavaScript cannot be called while a worker is being terminated.
  ignoringErrors(entry.mapped().callback);
}

void Mailbox::close() {
  {
    std::lock_guard lock(channel_->mutex);
    channel_->function = nullptr;
  }
  pending_.clear();
}

}  // namespace warpstep::binding
