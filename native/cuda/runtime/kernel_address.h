// Every call of the CUDA runtime that names a kernel goes through here.
#pragma once

#include "cuda/runtime/check.h"

namespace warpstep::cuda {

class KernelAddress {
 public:
  template <class... Parameters>
  KernelAddress(void (*kernel)(Parameters...)) : address_(reinterpret_cast<const void*>(kernel)) {}

  // Returns the status of call(kernel). Once CUDA 12's runtime has lacked memory to load a module, it refuses the
  // addresses of that module's kernels for good. Given a kernel's handle, it tries again.
  template <class Call>
  cudaError_t passTo(const Call& call) const {
    const cudaError_t status = call(address_);
#if CUDART_VERSION >= 12080
    cudaKernel_t handle = nullptr;
    if (!succeeded(status) && status == cudaErrorMemoryAllocation && succeeded(cudaGetKernel(&handle, address_)))
      return call(handle);
#endif
    return status;
  }

  cudaError_t launch(const cudaLaunchConfig_t& config, void** parameters) const;
  cudaError_t setAttribute(cudaFuncAttribute attribute, int value) const;
  // This also loads the kernel.
  cudaError_t readAttributes(cudaFuncAttributes& attributes) const;

 private:
  const void* address_;
};

template <class... Parameters, class... Arguments>
cudaError_t tryLaunch(const cudaLaunchConfig_t& config, void (*kernel)(Parameters...), const Arguments&... arguments) {
  return [&](Parameters... parameters) {
    void* addresses[] = {&parameters...};
    return KernelAddress(kernel).launch(config, addresses);
  }(arguments...);
}

}  // namespace warpstep::cuda
