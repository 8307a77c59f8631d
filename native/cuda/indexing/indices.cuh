#pragma once

#include "core/ops/indexing.h"
#include "cuda/kernel/launch.cuh"

namespace warpstep::cuda {

// Loads indices first, first + step, and so on, as far as `end`; the rest are 0. For the usual dtypes, all the loads
// are in flight at once.
template <int N>
WS_DEVICE void loadIndices(int64_t (&values)[N], Dense indices, int64_t first, int step, int64_t end) {
  const int left = int(min(end - first, int64_t(N * step)));
  const auto loadAll = [&](auto load) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = i * step < left ? load(first + i * step) : 0;
  };
  if (indices.dtype == DType::Int64)
    loadAll([&](int64_t at) { return indices.as<int64_t>()[at]; });
  else if (indices.dtype == DType::Int32)
    loadAll([&](int64_t at) { return indices.as<int32_t>()[at]; });
  else
    loadAll([&](int64_t at) { return Integers::load<int32_t>(indices.data, indices.dtype, at); });
}

}  // namespace warpstep::cuda
