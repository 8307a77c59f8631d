#include <cstdlib>

#include "cuda/runtime/device.h"
#include "cuda/runtime/kernel_address.h"

namespace warpstep::cuda {
namespace {

constexpr int kTuringSharedBytes = 64 * 1024;
constexpr int kHopper = 90, kFirstDriverToCaptureOverlap = 12030;

__global__ void probe() {}

}  // namespace

Properties readProperties(int index) {
  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, index));
    return value;
  };
  // What counts is the architecture that the loaded code was compiled for, which may be older than the card. This also
  // fails early if the build has no code for the card.
  cudaFuncAttributes compiled{};
  const cudaError_t status = KernelAddress(probe).readAttributes(compiled);
  if (!succeeded(status) && (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction))
    throw Error("ERR_DEVICE_UNAVAILABLE", "this build has no code for the GPU; run `npx warpstep build --clean`");
  check(status);
  const int multiprocessors = attribute(cudaDevAttrMultiProcessorCount);
  // Lets tests on a new card take the paths that the oldest supported one would.
  if (const char* portable = std::getenv("WARPSTEP_PORTABLE"); portable && portable == std::string("1")) {
    return {multiprocessors, kTuringSharedBytes, false};
  }
  int driver = 0;
  check(cudaDriverGetVersion(&driver));
  return {multiprocessors, attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
          compiled.ptxVersion >= kHopper && driver >= kFirstDriverToCaptureOverlap};
}

}  // namespace warpstep::cuda
