#include "core/resource.h"

#include <algorithm>

#include "core/error.h"

namespace warpstep {

void Resource::forgetFinishedUsers() {
  const auto finished = [](const auto& user) { return user->isClosed() && user->record()->done(); };
  users_.erase(std::remove_if(users_.begin(), users_.end(), finished), users_.end());
}

Buffer::Buffer(Device& device, void* data, size_t bytes, std::shared_ptr<void> owner, bool pinned)
    : device_(device), data_(static_cast<char*>(data)), bytes_(bytes), owner_(std::move(owner)), pinned_(pinned) {}

Buffer::Buffer(Stream& home, void* data, size_t bytes)
    : home_(share(home)),
      device_(home.device()),
      data_(static_cast<char*>(data)),
      bytes_(bytes),
      homeEpoch_(home.epoch_) {}

Buffer::~Buffer() {
  if (countedIn_) *countedIn_ -= bytes_;
  if (!owner_) return;
  for (const auto& user : users_) ignoringErrors([&] { user->record()->notify([owner = owner_] {}); });
}

// Until `home` reaches the allocation, the memory may still belong to an earlier tensor.
void Buffer::beforeFirstUse(Stream& stream) {
  if (home_ && home_.get() != &stream) stream.waitForAllocation(*home_, homeEpoch_);
}

}  // namespace warpstep
