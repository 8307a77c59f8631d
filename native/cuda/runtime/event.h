#pragma once

#include "cuda/runtime/device.h"

namespace warpstep::cuda {

// Runs `task` on the driver's thread when `stream` gets there, or at once if the device has failed.
void addCallback(cudaStream_t stream, HostTask task);

class Event final : public warpstep::Event {
 public:
  Event(Device& device, cudaStream_t stream, bool timed);
  ~Event() override { succeeded(cudaEventDestroy(handle_)); }

  cudaEvent_t handle() const { return handle_; }
  bool done() override;
  void block() override { check(cudaEventSynchronize(handle_)); }
  void notify(HostTask task) override;
  double millisecondsSince(warpstep::Event& start) override;

 private:
  Device& device_;
  cudaEvent_t handle_ = nullptr;
};

}  // namespace warpstep::cuda
