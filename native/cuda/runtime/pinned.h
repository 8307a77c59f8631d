#pragma once

#include <memory>

namespace warpstep::cuda {

// Page-locked host memory that every GPU can address; null when there is no room. Dropping it makes no CUDA call, so
// host tasks may hold it.
std::shared_ptr<void> tryAllocatePinned(size_t bytes);
std::shared_ptr<void> allocatePinned(size_t bytes);

}  // namespace warpstep::cuda
