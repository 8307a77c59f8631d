// What the machine offers.
#include <dlfcn.h>

#include "binding/call.h"

namespace warpstep::binding {
namespace {

// Asks the driver itself, so that a build without CUDA can tell that it is wasting a GPU. 0 when there is none.
int driverVersion() {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL);
  const auto getVersion = driver ? reinterpret_cast<int (*)(int*)>(dlsym(driver, "cuDriverGetVersion")) : nullptr;
  int version = 0;
  return getVersion && getVersion(&version) == 0 ? version : 0;
}

}  // namespace

WS_EXPORT(cudaInfo) {
  auto info = Napi::Object::New(call.env());
  auto gpus = Napi::Array::New(call.env());
  const int driver = driverVersion();
  info["driverVersion"] = driver;
  info["runtimeVersion"] = 0;
  info["gpus"] = gpus;
#ifdef WARPSTEP_WITH_CUDA
  info["runtimeVersion"] = CUDART_VERSION;
  int count = 0;
  const cudaError_t status = driver == 0 ? cudaErrorNoDevice : cudaGetDeviceCount(&count);
  if (!cuda::succeeded(status) && status != cudaErrorNoDevice) info["failure"] = cuda::describe(status);
  for (int index = 0; status == cudaSuccess && index < count; ++index) {
    cudaDeviceProp properties{};
    cuda::check(cudaGetDeviceProperties(&properties, index));
    auto gpu = Napi::Object::New(call.env());
    gpu["name"] = static_cast<const char*>(properties.name);
    gpu["capability"] = properties.major * 10 + properties.minor;
    gpu["memoryBytes"] = double(properties.totalGlobalMem);
    gpus[uint32_t(index)] = gpu;
  }
#endif
  call.returns(info);
}

WS_EXPORT(memoryStats) {
  Device& device = call.device();
  auto stats = Napi::Object::New(call.env());
  stats["allocatedBytes"] = double(device.memoryStats().allocatedBytes);
  stats["peakBytes"] = double(device.memoryStats().peakBytes);
  stats["scratchBytes"] = double(device.memoryStats().scratchBytes);
  stats["reservedBytes"] = double(device.reservedBytes());
  call.returns(stats);
}

WS_EXPORT(resetPeakMemory) { call.device().resetPeak(); }

}  // namespace warpstep::binding
