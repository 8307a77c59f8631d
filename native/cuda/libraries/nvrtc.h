// NVRTC, with which cuDNN compiles some of its engines.
#pragma once

#include "cuda/libraries/loader.h"

namespace warpstep::cuda {

// 1000 × major + 10 × minor, as CUDA counts.
inline int nvrtcVersion() {
  Library::Names names;
  for (const int major : libraries::usableCudaMajors()) names.push_back("libnvrtc.so." + std::to_string(major));
  const Library library("NVRTC", {}, names, "Run `npx warpstep setup`");
  int (*getVersion)(int* major, int* minor) = nullptr, major = 0, minor = 0;
  library.bind(getVersion, "nvrtcVersion");
  getVersion(&major, &minor);
  return 1000 * major + 10 * minor;
}

}  // namespace warpstep::cuda
