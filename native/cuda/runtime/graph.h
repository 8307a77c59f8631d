#pragma once

#include "core/graph.h"
#include "cuda/runtime/stream.h"

namespace warpstep::cuda {

class Graph final : public warpstep::Graph {
 public:
  using warpstep::Graph::Graph;
  ~Graph() override { close(); }

 private:
  std::shared_ptr<warpstep::Stream> createCaptureStream(bool first) override {
    activate(device().index());
    auto stream =
        std::make_shared<Stream>(static_cast<Device&>(device()), createStreamHandle(), Stream::Ownership::Ours, this);
    // Relaxed, since real streams go on allocating and freeing during the capture.
    if (first) check(cudaStreamBeginCapture(stream->handle(), cudaStreamCaptureModeRelaxed));
    return stream;
  }

  void endCapture(warpstep::Stream& first, bool keep) override {
    activate(device().index());
    cudaGraph_t recorded = nullptr;
    check(cudaStreamEndCapture(static_cast<Stream&>(first).handle(), &recorded));
    const cudaError_t status = keep ? cudaGraphInstantiate(&executable_, recorded, 0) : cudaSuccess;
    cudaGraphDestroy(recorded);
    check(status);
  }

  void launch(warpstep::Stream& stream) override {
    activate(device().index());
    check(cudaGraphLaunch(executable_, static_cast<Stream&>(stream).handle()));
  }

  void releaseRecording() override {
    if (executable_) succeeded(cudaGraphExecDestroy(executable_));
    executable_ = nullptr;
  }

  cudaGraphExec_t executable_ = nullptr;
};

}  // namespace warpstep::cuda
