// The few calls of the driver API that the runtime API lacks. They are looked up by their versioned names, which stay
// the same from CUDA 12.0 on, while the runtime's own ways to find them do not.
#pragma once

#include <cudaTypedefs.h>
#include <dlfcn.h>

#include "cuda/runtime/check.h"

namespace warpstep::cuda {

class Driver {
 public:
  PFN_cuGetErrorName_v6000 errorName;
  PFN_cuStreamWaitValue32_v11070 waitValue;
  PFN_cuMemAddressReserve_v10020 reserveAddresses;
  PFN_cuMemAddressFree_v10020 freeAddresses;
  PFN_cuMemCreate_v10020 createPages;
  PFN_cuMemRelease_v10020 releasePages;
  PFN_cuMemMap_v10020 map;
  PFN_cuMemUnmap_v10020 unmap;
  PFN_cuMemSetAccess_v10020 setAccess;

  static const Driver& load() {
    static const Driver loaded;
    return loaded;
  }

  void check(CUresult status) const {
    if (status == CUDA_SUCCESS) return;
    const char* name = nullptr;
    errorName(status, &name);
    throw Error("ERR_CUDA", name ? name : "driver error " + std::to_string(status));
  }

  // False when there is no room; any other failure throws.
  bool wasGranted(CUresult status) const {
    if (status != CUDA_ERROR_OUT_OF_MEMORY) check(status);
    return status == CUDA_SUCCESS;
  }

 private:
  Driver() {
    void* library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL);
    const auto bind = [&](auto& function, const char* name) {
      function = reinterpret_cast<std::decay_t<decltype(function)>>(library ? dlsym(library, name) : nullptr);
      if (!function) throw Error("ERR_CUDA", std::string("the driver lacks ") + name);
    };
    bind(errorName, "cuGetErrorName");
    bind(waitValue, "cuStreamWaitValue32_v2");
    bind(reserveAddresses, "cuMemAddressReserve");
    bind(freeAddresses, "cuMemAddressFree");
    bind(createPages, "cuMemCreate");
    bind(releasePages, "cuMemRelease");
    bind(map, "cuMemMap");
    bind(unmap, "cuMemUnmap");
    bind(setAccess, "cuMemSetAccess");
  }
};

}  // namespace warpstep::cuda
