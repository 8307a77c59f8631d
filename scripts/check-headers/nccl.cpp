#include <nccl.h>

#include "cuda/libraries/nccl.h"
#include "same.h"

SAME(Nccl::kSuccess, ncclSuccess);
SAME(Nccl::kCudaError, ncclUnhandledCudaError);
SAME(Nccl::kRemoteError, ncclRemoteError);
SAME(Nccl::kInProgress, ncclInProgress);
SAME(Nccl::kInt8, ncclInt8);
SAME(Nccl::kUInt8, ncclUint8);
SAME(Nccl::kInt32, ncclInt32);
SAME(Nccl::kInt64, ncclInt64);
SAME(Nccl::kFloat16, ncclFloat16);
SAME(Nccl::kFloat32, ncclFloat32);
SAME(Nccl::kFloat64, ncclFloat64);
SAME(Nccl::kBFloat16, ncclBfloat16);
SAME(Nccl::kSum, ncclSum);
SAME(Nccl::kMax, ncclMax);
SAME(Nccl::kMin, ncclMin);
SAME(Nccl::kAverage, ncclAvg);

SAME(sizeof(Nccl::UniqueId), sizeof(ncclUniqueId));

constexpr ncclConfig_t kTheirConfig = NCCL_CONFIG_INITIALIZER;
SAME(Nccl::Config::kUnset, NCCL_CONFIG_UNDEF_INT);
SAME(Nccl::Config{}.magic, kTheirConfig.magic);
SAME(sizeof(Nccl::Config), sizeof(ncclConfig_t));
SAME_FIELD(Nccl::Config, size, ncclConfig_t, size);
SAME_FIELD(Nccl::Config, magic, ncclConfig_t, magic);
SAME_FIELD(Nccl::Config, version, ncclConfig_t, version);
SAME_FIELD(Nccl::Config, blocking, ncclConfig_t, blocking);
SAME_FIELD(Nccl::Config, cgaClusterSize, ncclConfig_t, cgaClusterSize);
SAME_FIELD(Nccl::Config, minCtas, ncclConfig_t, minCTAs);
SAME_FIELD(Nccl::Config, maxCtas, ncclConfig_t, maxCTAs);
SAME_FIELD(Nccl::Config, netName, ncclConfig_t, netName);
SAME_FIELD(Nccl::Config, splitShare, ncclConfig_t, splitShare);
SAME_FIELD(Nccl::Config, trafficClass, ncclConfig_t, trafficClass);
