// The part of NVRTC's interface that users' kernels need. It works without a GPU, and needs no CUDA headers.
#pragma once

#include <memory>

#include "cuda/libraries/loader.h"

namespace warpstep::cuda {

struct Nvrtc {
  static constexpr int kSuccess = 0, kCompilationError = 6;

  using GetSize = int(void* program, size_t*);
  using GetText = int(void* program, char*);

  int (*getVersion)(int* major, int* minor);
  const char* (*getErrorString)(int);
  int (*getArchitectureCount)(int*);
  int (*getArchitectures)(int*);
  int (*createProgram)(void**, const char* source, const char* name, int headerCount, const char* const* headers,
                       const char* const* headerNames);
  int (*destroyProgram)(void**);
  int (*compileProgram)(void*, int optionCount, const char* const* options);
  GetSize *getLogSize, *getCubinSize, *getPtxSize;
  GetText *getLog, *getCubin, *getPtx;

  static const Nvrtc& load() {
    static const Nvrtc loaded;
    return loaded;
  }

  // 1000 × major + 10 × minor, as CUDA counts.
  int version() const {
    int major = 0, minor = 0;
    check(getVersion(&major, &minor));
    return 1000 * major + 10 * minor;
  }

  // A cubin, since PTX from a newer NVRTC fails on an older driver. For a GPU that NVRTC does not know, PTX.
  std::string compile(const std::string& source, const std::string& name, int capability) const {
    void* program = nullptr;
    check(createProgram(&program, source.c_str(), name.c_str(), 0, nullptr, nullptr));
    const std::unique_ptr<void*, int (*)(void**)> owner(&program, destroyProgram);
    const auto fetch = [&](GetSize* getSize, GetText* getText) {
      size_t bytes = 0;
      check(getSize(program, &bytes));
      std::string text(bytes, '\0');
      check(getText(program, text.data()));
      return text;
    };
    const int known = newestKnownUpTo(capability);
    const std::string target =
        std::string("--gpu-architecture=") + (known == capability ? "sm_" : "compute_") + std::to_string(known);
    const char* options[] = {target.c_str(), "--std=c++17", "--generate-line-info"};
    const int status = compileProgram(program, int(std::size(options)), options);
    if (status == kCompilationError)
      throw Error("ERR_INVALID_ARGUMENT",
                  name + ": the kernel does not compile:\n" + fetch(getLogSize, getLog).c_str());
    if (status != kSuccess)
      throw Error("ERR_CUDA", name + ": " + getErrorString(status) + ". " + fetch(getLogSize, getLog).c_str());
    return known == capability ? fetch(getCubinSize, getCubin) : fetch(getPtxSize, getPtx);
  }

 private:
  void check(int status) const {
    if (status != kSuccess) throw Error("ERR_CUDA", getErrorString(status));
  }

  int newestKnownUpTo(int capability) const {
    int count = 0, newest = 0;
    check(getArchitectureCount(&count));
    std::vector<int> known(count);
    check(getArchitectures(known.data()));
    for (const int architecture : known) {
      if (architecture <= capability) newest = std::max(newest, architecture);
    }
    return newest;
  }

  Nvrtc() {
    Library::Names names;
    for (const int major : libraries::usableCudaMajors()) names.push_back("libnvrtc.so." + std::to_string(major));
    const Library library("NVRTC, which compiles kernels,", Library::fromEnvironment("WARPSTEP_NVRTC"), names,
                          "Run `npx warpstep setup`");
    library.preloadParts("libnvrtc-builtins.so.*");
    library.bind(getVersion, "nvrtcVersion");
    library.bind(getErrorString, "nvrtcGetErrorString");
    library.bind(getArchitectureCount, "nvrtcGetNumSupportedArchs");
    library.bind(getArchitectures, "nvrtcGetSupportedArchs");
    library.bind(createProgram, "nvrtcCreateProgram");
    library.bind(destroyProgram, "nvrtcDestroyProgram");
    library.bind(compileProgram, "nvrtcCompileProgram");
    library.bind(getLogSize, "nvrtcGetProgramLogSize");
    library.bind(getLog, "nvrtcGetProgramLog");
    library.bind(getCubinSize, "nvrtcGetCUBINSize");
    library.bind(getCubin, "nvrtcGetCUBIN");
    library.bind(getPtxSize, "nvrtcGetPTXSize");
    library.bind(getPtx, "nvrtcGetPTX");
  }
};

}  // namespace warpstep::cuda
