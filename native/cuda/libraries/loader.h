#pragma once

#include <dlfcn.h>

#include <cstdlib>
#include <string>
#include <vector>

#include "core/error.h"

namespace warpstep {

// A shared library that is loaded on first use and stays loaded.
class Library {
 public:
  // A path that the user may have chosen, and the name of the setting that chooses it.
  struct Choice {
    std::string setting, path;
  };

  static Choice fromEnvironment(const char* variable) {
    const char* path = std::getenv(variable);
    return {variable, path ? path : ""};
  }

  // Opens the chosen path if there is one, or else the first of `names` that loads.
  Library(const std::string& title, const Choice& choice, std::vector<std::string> names, const std::string& remedy)
      : title_(title) {
    if (!choice.path.empty()) names = {choice.path};
    std::string tried;
    for (const auto& name : names) {
      handle_ = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL);
      if (handle_) return;
      tried += std::string("\n  ") + dlerror();
    }
    throw Error("ERR_DEVICE_UNAVAILABLE", title + " could not be loaded. " + remedy + ", or set " + choice.setting +
                                              " to its path. Tried:" + tried);
  }

  template <class Function>
  void bind(Function*& function, const char* name) const {
    function = reinterpret_cast<Function*>(dlsym(handle_, name));
    if (!function) throw Error("ERR_DEVICE_UNAVAILABLE", "this " + title_ + " lacks " + name + "; install a newer one");
  }

 private:
  std::string title_;
  void* handle_ = nullptr;
};

}  // namespace warpstep
