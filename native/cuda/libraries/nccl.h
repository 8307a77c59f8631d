// The part of NCCL's interface that collectives use, so that the build needs neither its header nor the library.
#pragma once

#include <climits>

#include "cuda/libraries/loader.h"

struct CUstream_st;

namespace warpstep::cuda {

struct Nccl {
  static constexpr int kSuccess = 0, kCudaError = 1, kRemoteError = 6, kInProgress = 7;
  enum Type { kInt8 = 0, kUInt8 = 1, kInt32 = 2, kInt64 = 4, kFloat16 = 6, kFloat32 = 7, kFloat64 = 8, kBFloat16 = 9 };
  enum Op { kSum = 0, kMax = 2, kMin = 3, kAverage = 4 };

  struct UniqueId {
    char bytes[128];
  };

  // As of NCCL 2.18. Later versions fill in their newer fields by `size` and `version`.
  struct Config {
    static constexpr int kUnset = INT_MIN;
    size_t size = sizeof(Config);
    unsigned magic = 0xcafebeef, version = 21800;
    int blocking = 0, cgaClusterSize = kUnset, minCtas = kUnset, maxCtas = kUnset;
    const char* netName = nullptr;
    int splitShare = kUnset;
    // Where the next version's first field lies; it must not be left as padding.
    int trafficClass = kUnset;
  };

  using Reduce = int(const void* send, void* receive, size_t count, int type, int op, void* communicator, CUstream_st*);

  int (*getVersion)(int*);
  int (*getUniqueId)(UniqueId*);
  const char* (*getErrorString)(int);
  const char* (*getLastError)(void*);
  int (*commInitRankConfig)(void**, int worldSize, UniqueId, int rank, Config*);
  int (*commGetAsyncError)(void*, int*);
  int (*commAbort)(void*);
  int (*allGather)(const void* send, void* receive, size_t count, int type, void* communicator, CUstream_st*);
  int (*broadcast)(const void* send, void* receive, size_t count, int type, int root, void* communicator, CUstream_st*);
  Reduce *allReduce, *reduceScatter;

  // The first call that succeeds decides which library the process uses.
  static const Nccl& load(const std::string& path) {
    static const Nccl loaded(
        Library("NCCL, which groups of GPUs need,",
                path.empty() ? Library::fromEnvironment("WARPSTEP_NCCL") : Library::Choice{"the ncclPath option", path},
                {"libnccl.so.2"}, "Run `npx warpstep setup` to install NCCL 2.26 or newer", objectIfOld));
    return loaded;
  }

 private:
  // Before 2.26, a non-blocking call keeps its job in the calling thread's storage, and ours come from several threads.
  static std::string objectIfOld(const Library& library) {
    int (*getVersion)(int*) = nullptr, version = 0;
    library.bind(getVersion, "ncclGetVersion");
    getVersion(&version);
    if (version >= 22600) return "";
    // Up to 2.8 the major version counted thousands.
    return "it is version 2." + std::to_string(version % (version < 10000 ? 1000 : 10000) / 100) + ", which is too old";
  }

  explicit Nccl(const Library& library) {
    library.bind(getVersion, "ncclGetVersion");
    library.bind(getUniqueId, "ncclGetUniqueId");
    library.bind(getErrorString, "ncclGetErrorString");
    library.bind(getLastError, "ncclGetLastError");
    library.bind(commInitRankConfig, "ncclCommInitRankConfig");
    library.bind(commGetAsyncError, "ncclCommGetAsyncError");
    library.bind(commAbort, "ncclCommAbort");
    library.bind(allGather, "ncclAllGather");
    library.bind(broadcast, "ncclBroadcast");
    library.bind(allReduce, "ncclAllReduce");
    library.bind(reduceScatter, "ncclReduceScatter");
  }
};

}  // namespace warpstep::cuda
