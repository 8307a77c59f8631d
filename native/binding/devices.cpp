// What the machine offers.
#include "binding/call.h"
#include "cuda/libraries/search.h"

namespace warpstep::binding {

WS_EXPORT(cudaInfo) {
  auto info = Napi::Object::New(call.env());
  auto gpus = Napi::Array::New(call.env());
  // From the driver itself, so that a build without CUDA can tell that it is wasting a GPU.
  const int driver = libraries::driverVersion();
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

WS_EXPORT(libraryCache) { call.returns(Napi::String::New(call.env(), libraries::cacheFolder())); }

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
