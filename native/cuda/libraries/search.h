// Where NVIDIA's libraries may lie when the system's loader does not know of them. It needs no CUDA headers.
#pragma once

#include <dlfcn.h>
#include <glob.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <string>
#include <string_view>
#include <vector>

namespace warpstep::libraries {

using Paths = std::vector<std::string>;

// The newest CUDA that the driver supports, as 1000 × major + 10 × minor. 0 when there is no driver.
inline int driverVersion() {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL);
  const auto getVersion = driver ? reinterpret_cast<int (*)(int*)>(dlsym(driver, "cuDriverGetVersion")) : nullptr;
  int version = 0;
  return getVersion && getVersion(&version) == 0 ? version : 0;
}

// CUDA 13's libraries do not run on an older driver, while CUDA 12's run on any.
inline std::vector<int> usableCudaMajors() {
  const int driver = driverVersion();
  return driver == 0 || driver >= 13000 ? std::vector{13, 12} : std::vector{12};
}

// What matches a glob `pattern` under `root`, whose own characters are taken literally. A relative root matches
// nothing, so that no code is ever loaded from whatever folder the program happens to run in.
inline Paths pathsUnder(const std::string& root, const std::string& pattern) {
  if (root.empty() || root.front() != '/') return {};
  std::string escaped;
  for (const char character : root) {
    if (std::string_view("\\*?[]{},").find(character) != std::string_view::npos) escaped += '\\';
    escaped += character;
  }
  glob_t found{};
  glob((escaped + "/" + pattern).c_str(), GLOB_BRACE, nullptr, &found);
  Paths paths(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  globfree(&found);
  return paths;
}

inline std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

// The folder that a variable names, or else its usual place in the home folder. Empty if there is neither.
inline std::string userFolder(const char* name, const char* inHome) {
  const std::string chosen = variable(name), home = variable("HOME");
  if (chosen.rfind('/', 0) == 0) return chosen;
  return home.empty() ? "" : home + "/" + inHome;
}

inline Paths listIn(const char* name) {
  const std::string text = variable(name);
  Paths entries;
  for (size_t begin = 0, end = 0; begin < text.size(); begin = end + 1) {
    end = std::min(text.find(':', begin), text.size());
    entries.push_back(text.substr(begin, end - begin));
  }
  return entries;
}

// Where `warpstep setup` installs. Each install is a folder in it whose name starts with cuda12- or cuda13-.
inline std::string cacheFolder() {
  const std::string caches = userFolder("XDG_CACHE_HOME", ".cache");
  return caches.empty() ? "" : caches + "/warpstep/libraries";
}

// The folders that exist, in the order in which they are tried.
inline Paths searchFolders() {
  Paths folders;
  const auto add = [&](const std::string& root, const std::string& pattern) {
    for (const auto& folder : pathsUnder(root, pattern)) {
      if (std::find(folders.begin(), folders.end(), folder) == folders.end()) folders.push_back(folder);
    }
  };
  // CUDA 12's wheels have a folder each, such as nvidia/cublas/lib. Most of CUDA 13's share nvidia/cu13/lib.
  const std::string wheels = "nvidia/*/lib";
  const std::string inPython = "{lib,lib64}/python3*/{site,dist}-packages/" + wheels;

  for (const char* name : {"CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH"}) add(variable(name), "{lib,lib64}");
  add("/usr/local/cuda", "lib64");

  for (const auto& entry : listIn("PYTHONPATH")) add(entry, wheels);
  for (const char* name : {"VIRTUAL_ENV", "CONDA_PREFIX"}) add(variable(name), inPython);
  add(userFolder("PYTHONUSERBASE", ".local"), inPython);
  for (const auto& bin : listIn("PATH")) {
    if (access((bin + "/python3").c_str(), X_OK) == 0) add(bin, "../" + inPython);
  }
  add(userFolder("PYENV_ROOT", ".pyenv"), "versions/*/" + inPython);
  for (const char* prefix : {"/usr/local", "/usr"}) add(prefix, inPython);

  for (const int major : usableCudaMajors())
    add(cacheFolder(), "cuda" + std::to_string(major) + "-*/{lib," + wheels + "}");
  return folders;
}

}  // namespace warpstep::libraries
