// Things that must outlive the work queued on them.
#pragma once

#include <vector>

#include "core/stream.h"

namespace warpstep {

// Notes which streams have used it, so that an op costs no event: events are recorded only when memory is freed.
class Resource : public Object {
 public:
  // `member` lives as long as this does, and counts as used wherever this is. Add members before the first use.
  void addMember(Resource& member) { members_.push_back(share(member)); }

 protected:
  friend class Stream;
  virtual void beforeFirstUse(Stream&) {}

  std::vector<std::shared_ptr<Stream>> users_;

 private:
  void forgetFinishedUsers();

  std::vector<std::shared_ptr<Resource>> members_;
};

class Buffer : public Resource {
 public:
  ~Buffer() override;

  Device& device() const { return device_; }
  char* data() const { return data_; }
  size_t bytes() const { return bytes_; }
  bool isPinned() const { return pinned_; }

  // Memory that `owner` frees when the last stream has finished with it, on any thread.
  Buffer(Device& device, void* data, size_t bytes, std::shared_ptr<void> owner, bool pinned = false);

 protected:
  // Memory that is valid only from this point of `home`. The subclass frees it.
  Buffer(Stream& home, void* data, size_t bytes);

  std::shared_ptr<Stream> home_;

 private:
  friend class Device;
  void beforeFirstUse(Stream& stream) override;

  Device& device_;
  char* data_;
  size_t bytes_;
  std::shared_ptr<void> owner_;
  bool pinned_ = false;
  uint64_t homeEpoch_ = 0;
  size_t* countedIn_ = nullptr;
};

}  // namespace warpstep
