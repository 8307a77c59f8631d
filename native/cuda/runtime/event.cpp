#include "cuda/runtime/event.h"

namespace warpstep::cuda {

// Not cudaLaunchHostFunc: that skips the call after a device failure, which would leave a promise pending for ever.
void addCallback(cudaStream_t stream, HostTask task) {
  const cudaStreamCallback_t run = [](cudaStream_t, cudaError_t, void* pending) {
    const std::unique_ptr<HostTask> owned(static_cast<HostTask*>(pending));
    ignoringErrors(*owned);
  };
  auto* pending = new HostTask(std::move(task));
  const cudaError_t status = cudaStreamAddCallback(stream, run, pending, 0);
  if (!succeeded(status)) run(stream, status, pending);
}

Event::Event(Device& device, cudaStream_t stream, bool timed) : device_(device) {
  activate(device.index());
  check(cudaEventCreateWithFlags(&handle_, timed ? cudaEventDefault : cudaEventDisableTiming));
  const cudaError_t status = cudaEventRecord(handle_, stream);
  if (!succeeded(status)) cudaEventDestroy(handle_);
  check(status);
}

bool Event::done() {
  const cudaError_t status = cudaEventQuery(handle_);
  return succeeded(status) || status != cudaErrorNotReady;
}

void Event::notify(HostTask task) {
  if (done()) return task();
  const cudaStream_t waiter = device_.callbackStream();
  succeeded(cudaStreamWaitEvent(waiter, handle_));
  addCallback(waiter, std::move(task));
}

double Event::millisecondsSince(warpstep::Event& start) {
  auto* first = dynamic_cast<Event*>(&start);
  require(first && &first->device_ == &device_, "the events belong to different devices");
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, first->handle_, handle_));
  return milliseconds;
}

}  // namespace warpstep::cuda
