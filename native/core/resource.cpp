#include "core/resource.h"

#include <algorithm>

#include "core/error.h"

namespace warpstep {

// Members hear only of each stream's first use, so that using a long table costs no more than using one buffer.
Resource::~Resource() {
  for (const auto& member : members_) {
    for (const User& user : users_) member->extendUse(*user.stream, user.lastEpoch);
  }
}

bool Resource::useInCapture(Stream& stream, uint64_t epoch) {
  for (const auto& member : members_) member->useInCapture(stream, epoch);
  return false;
}

std::vector<Stream*> Resource::userStreams() const {
  std::vector<Stream*> streams;
  for (const User& user : users_) streams.push_back(user.stream.get());
  return streams;
}

bool Resource::extendUse(const Stream& stream, uint64_t epoch) {
  for (User& user : users_) {
    if (user.stream.get() != &stream) continue;
    user.lastEpoch = std::max(user.lastEpoch, epoch);
    return true;
  }
  return false;
}

void Resource::forgetFinishedUsers() {
  const auto finished = [](const User& user) { return user.stream->isClosed() && user.stream->record()->done(); };
  users_.erase(std::remove_if(users_.begin(), users_.end(), finished), users_.end());
}

Buffer::Buffer(Device& device, void* data, size_t bytes, std::shared_ptr<void> owner, bool pinned)
    : device_(device), data_(static_cast<char*>(data)), bytes_(bytes), owner_(std::move(owner)), pinned_(pinned) {}

Buffer::~Buffer() {
  if (countedIn_) *countedIn_ -= bytes_;
  if (!owner_) return;
  for (const User& user : users_) ignoringErrors([&] { user.stream->record()->notify([owner = owner_] {}); });
}

}  // namespace warpstep
