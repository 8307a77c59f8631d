// The one way to load a library of NVIDIA's. It needs no CUDA headers, so builds without CUDA can test it.
#pragma once

#include <link.h>

#include <functional>
#include <optional>

#include "core/error.h"
#include "cuda/libraries/search.h"

namespace warpstep {

// A shared library that is loaded on first use and stays loaded.
class Library {
 public:
  using Names = std::vector<std::string>;

  // A path that the user may have chosen, and the name of the setting that chooses it.
  struct Choice {
    std::string setting, path;
  };

  static Choice fromEnvironment(const char* variable) { return {variable, libraries::variable(variable)}; }

  // Says why a copy will not do, such as its age, and the search then goes on. Empty if it will do.
  using Objection = std::function<std::string(const Library&)>;

  // Opens the chosen path if there is one. Otherwise it opens the first of the sonames `names` on the system's path,
  // or else in the first of libraries::searchFolders() that has one.
  Library(const std::string& title, const Choice& choice, const Names& names, const std::string& remedy,
          const Objection& objection = nullptr)
      : title_(title) {
    std::string tried;
    for (const auto& candidate : choice.path.empty() ? candidatesFor(names) : Names{choice.path}) {
      const std::string problem = open(candidate, objection);
      if (problem.empty()) return;
      tried += "\n  " + problem;
    }
    if (choice.path.empty()) tried += "\n  the usual folders of conda, CUDA and pip";
    const std::string orChoose = choice.setting.empty() ? "" : ", or set " + choice.setting + " to its path";
    throw Error("ERR_DEVICE_UNAVAILABLE", title + " could not be loaded. " + remedy + orChoose + ". Tried:" + tried);
  }

  template <class Function>
  void bind(Function*& function, const char* name) const {
    function = reinterpret_cast<Function*>(dlsym(handle_, name));
    if (!function) throw Error("ERR_DEVICE_UNAVAILABLE", "this " + title_ + " lacks " + name + "; install a newer one");
  }

  // The file that was loaded.
  std::string path() const {
    link_map* map = nullptr;
    dlinfo(handle_, RTLD_DI_LINKMAP, &map);
    return map->l_name;
  }

  std::string folder() const {
    const std::string file = path();
    return file.substr(0, file.rfind('/'));
  }

  // Loads one of `names` for a library that will open it by its soname, which finds what is already loaded wherever
  // it lies. A copy in this library's folder comes before the usual search. Empty if there is none.
  std::optional<Library> preload(const Names& names) const {
    Library companion(title_);
    for (const auto& name : names) {
      if ((companion.handle_ = dlopen(name.c_str(), RTLD_NOW | RTLD_NOLOAD))) return companion;
    }
    for (const auto& candidate : candidatesFor(names, folder())) {
      if (companion.open(candidate).empty()) return companion;
    }
    return std::nullopt;
  }

  // The same for this library's own parts, which must be of its version: all in its folder that match a glob pattern.
  void preloadParts(const std::string& pattern) const {
    for (const auto& part : libraries::pathsUnder(folder(), pattern)) Library(title_).open(part);
  }

 private:
  explicit Library(const std::string& title) : title_(title) {}

  static Names candidatesFor(const Names& names, const std::string& firstFolder = "") {
    Names candidates;
    const auto addFrom = [&](const std::string& folder) {
      for (const auto& name : names) {
        if (access((folder + "/" + name).c_str(), F_OK) == 0) candidates.push_back(folder + "/" + name);
      }
    };
    if (!firstFolder.empty()) addFrom(firstFolder);
    candidates.insert(candidates.end(), names.begin(), names.end());
    for (const auto& folder : libraries::searchFolders()) addFrom(folder);
    return candidates;
  }

  // Returns what went wrong, or nothing.
  std::string open(const std::string& candidate, const Objection& objection = nullptr) {
    handle_ = dlopen(candidate.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (!handle_) return dlerror();
    std::string problem;
    try {
      if (objection) problem = objection(*this);
    } catch (const Error& error) {
      problem = error.what();
    }
    if (problem.empty()) return "";
    problem = path() + ": " + problem;
    dlclose(handle_);
    return problem;
  }

  std::string title_;
  void* handle_ = nullptr;
};

}  // namespace warpstep
