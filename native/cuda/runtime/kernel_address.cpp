#include "cuda/runtime/kernel_address.h"

namespace warpstep::cuda {

cudaError_t KernelAddress::launch(const cudaLaunchConfig_t& config, void** parameters) const {
  return passTo([&](const void* kernel) { return cudaLaunchKernelExC(&config, kernel, parameters); });
}

cudaError_t KernelAddress::setAttribute(cudaFuncAttribute attribute, int value) const {
  return passTo([&](const void* kernel) { return cudaFuncSetAttribute(kernel, attribute, value); });
}

cudaError_t KernelAddress::readAttributes(cudaFuncAttributes& attributes) const {
  return passTo([&](const void* kernel) { return cudaFuncGetAttributes(&attributes, kernel); });
}

}  // namespace warpstep::cuda
