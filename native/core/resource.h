// Things that must outlive the work queued on them.
#pragma once

#include <vector>

#include "core/stream.h"

namespace warpstep {

// Notes which streams have used it, so that an op costs no event: events are recorded only when memory is freed.
class Resource : public Object {
 public:
  ~Resource() override;

  // `member` lives as long as this does, and counts as used wherever this is. Add members before the first use.
  void addMember(Resource& member) { members_.push_back(share(member)); }

 protected:
  friend class Stream;
  struct User {
    std::shared_ptr<Stream> stream;
    uint64_t lastEpoch;

    StreamPosition lastUse() const { return {stream->position().streamId, lastEpoch}; }
  };

  virtual void beforeFirstUse(Stream&) {}
  // Notes a use by a capture stream. Returns false if the graph must keep this resource for its replays.
  virtual bool useInCapture(Stream& stream, uint64_t epoch);
  std::vector<Stream*> userStreams() const;

  // Real streams only.
  std::vector<User> users_;

 private:
  // Returns false if `stream` is not a user yet.
  bool extendUse(const Stream& stream, uint64_t epoch);
  void forgetFinishedUsers();

  std::vector<std::shared_ptr<Resource>> members_;
};

class Buffer : public Resource {
 public:
  // `owner`, if there is one, frees the memory when the last stream has finished with it, on any thread.
  Buffer(Device& device, void* data, size_t bytes, std::shared_ptr<void> owner = nullptr, bool pinned = false);
  ~Buffer() override;

  Device& device() const { return device_; }
  char* data() const { return data_; }
  size_t bytes() const { return bytes_; }
  bool isPinned() const { return pinned_; }

 private:
  friend class Device;

  Device& device_;
  char* data_;
  size_t bytes_;
  std::shared_ptr<void> owner_;
  bool pinned_;
  size_t* countedIn_ = nullptr;
};

}  // namespace warpstep
