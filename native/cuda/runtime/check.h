#pragma once

#include <cuda_runtime_api.h>

#include "core/error.h"

namespace warpstep::cuda {

inline std::string describe(cudaError_t status) {
  return std::string(cudaGetErrorString(status)) + " (" + cudaGetErrorName(status) + ")";
}

// CUDA also keeps a failure as the thread's last error, where the next launch check would find it.
inline bool succeeded(cudaError_t status) {
  if (status != cudaSuccess) cudaGetLastError();
  return status == cudaSuccess;
}

inline void check(cudaError_t status) {
  if (!succeeded(status)) {
    throw Error(status == cudaErrorMemoryAllocation ? "ERR_OUT_OF_MEMORY" : "ERR_CUDA", describe(status));
  }
}

// Other libraries on this thread may have made another device current.
inline void activate(int device) {
  int current = -1;
  if (!succeeded(cudaGetDevice(&current)) || current != device) check(cudaSetDevice(device));
}

}  // namespace warpstep::cuda
