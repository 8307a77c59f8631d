#pragma once

#include <deque>

#include "cuda/runtime/event.h"

namespace warpstep::cuda {

cudaStream_t createStreamHandle();

class Stream final : public warpstep::Stream {
 public:
  enum class Ownership { Ours, Borrowed };
  Stream(Device& device, cudaStream_t handle, Ownership ownership, warpstep::Graph* graph);
  ~Stream() override { close(); }

  Device& gpu() const { return static_cast<Device&>(device()); }
  const Properties& properties() const { return gpu().properties(); }
  cudaStream_t handle() const { return handle_; }

  // Working memory for the op being queued. Ops on a stream run in turn, so they all share it.
  template <class T>
  T* scratch(int64_t count) {
    return static_cast<T*>(scratchBytes(count * sizeof(T)));
  }

  void runOnHost(HostTask task) override;
  void upload(void* destination, const void* host, size_t bytes) override;
  void download(void* host, const void* source, size_t bytes) override;
  // Copies between two buffers in stream order. One is on this device; the other may be anywhere.
  void transfer(const Buffer& to, void* destination, const Buffer& from, const void* source, size_t bytes);

 private:
  struct StagedUpload {
    std::shared_ptr<warpstep::Event> sent;
    std::shared_ptr<void> block;
    size_t bytes;
  };

  std::shared_ptr<warpstep::Event> recordEvent(bool timed) override;
  void waitForEvent(warpstep::Event& event) override;
  void releaseQueue() override;
  void* scratchBytes(size_t bytes);
  void copyAsync(void* destination, const void* source, size_t bytes);
  void reclaimUploads();

  cudaStream_t handle_;
  Ownership ownership_;
  std::shared_ptr<Buffer> scratch_;
  std::deque<StagedUpload> uploads_;
  size_t stagedBytes_ = 0;
};

}  // namespace warpstep::cuda
