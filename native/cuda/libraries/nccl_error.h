// Turns NCCL's statuses into errors that say what to do.
#pragma once

#include <string_view>

#include "cuda/libraries/nccl.h"

namespace warpstep::cuda {

constexpr std::string_view kNcclTrial = "its trial collective";

// Every rank is sent the first failure, so the message says whose it is.
inline Error ncclError(const Nccl& nccl, int status, int rank, std::string_view during) {
  const std::string detail = nccl.getLastError(nullptr);
  const auto says = [&](const char* words) { return detail.find(words) != std::string::npos; };
  const std::string message = "NCCL failed on rank " + std::to_string(rank) + " in " + std::string(during) + ": " +
                              nccl.getErrorString(status) + ". " + detail;
  if (status == Nccl::kRemoteError) return {"ERR_PEER_LOST", message};
  if (says("Duplicate GPU"))
    return {"ERR_CUDA", message + ". For ranks to share a GPU, start them with `warpstep run --share-gpu`"};

  // A kernel that NCCL had no room for was never granted its shared memory, so its launch is an invalid argument.
  const bool lacksKernel = during == kNcclTrial && says("invalid argument");
  if (status == Nccl::kCudaError && (lacksKernel || says("out of memory") || says("Failed to CUDA calloc"))) {
    return {"ERR_OUT_OF_MEMORY", message + ". NCCL reports this when the GPU has too little free memory for it. " +
                                     "Free some, and start the group again"};
  }
  return {"ERR_CUDA", message};
}

}  // namespace warpstep::cuda
