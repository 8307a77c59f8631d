// CUDA's virtual memory management, with which a capture's memory grows in place.
#pragma once

#include <memory>

namespace warpstep::cuda {

// Both give null when there is no room, and take multiples of kPageBytes. Dropping a result undoes the call at once, so
// no queued work may still need it.
std::shared_ptr<void> reserveDeviceAddresses(int device, size_t bytes);
std::shared_ptr<void> mapDevicePages(int device, char* address, size_t bytes);

}  // namespace warpstep::cuda
