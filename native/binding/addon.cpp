#include "binding/call.h"

namespace warpstep::binding {

WS_EXPORT_ENUM(DType);

WS_EXPORT(setErrorFactory) {
  const auto factory = call.value();
  require(factory.IsFunction(), "expected a function");
  call.environment().setErrorFactory(factory.As<Napi::Function>());
}

WS_EXPORT(release) { call.environment().release(call.number()); }

WS_EXPORT(watchOwner) {
  const double handle = call.number();
  const auto owner = call.value();
  require(owner.IsObject(), "expected an object");
  call.environment().watchOwner(handle, owner.As<Napi::Object>(), call.count(INT32_MAX));
}

WS_EXPORT(releaseCollected) { call.returnsNumber(double(call.environment().releaseCollected())); }

static Napi::Object initialize(Napi::Env env, Napi::Object exports) {
  auto* environment = new Environment(env);
  env.SetInstanceData(environment);
  // Hooks run last first, so this one runs while the mailbox's thread-safe function is still valid.
  env.AddCleanupHook([environment] { ignoringErrors([&] { environment->shutDown(); }); });

  exports["slots"] = environment->createSlots();
  auto enums = Napi::Object::New(env);
  for (const auto& [name, members] : exportedEnums()) enums[name] = members;
  exports["enums"] = enums;
  for (const Export* entry = Export::first; entry; entry = entry->next) {
    napi_value function = nullptr;
    napi_create_function(env, entry->name, NAPI_AUTO_LENGTH, Call::invoke, const_cast<Export*>(entry), &function);
    exports.Set(entry->name, function);
  }
  return exports;
}

NODE_API_MODULE(warpstep, initialize)

}  // namespace warpstep::binding
