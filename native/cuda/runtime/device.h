#pragma once

#include "core/device.h"
#include "cuda/runtime/memory_pool.h"

namespace warpstep::cuda {

// What kernels are chosen by.
struct Properties {
  int multiprocessors;

  int sharedBytesPerBlock;
  bool overlapsLaunches;
};

// Of the current device.
Properties readProperties(int index);

class Device final : public warpstep::Device {
 public:
  explicit Device(int index);
  ~Device() override;

  const Properties& properties() const { return properties_; }
  void throwLateError(const LateError& late) override;
  size_t reservedBytes() override { return pool_.reservedBytes(); }
  std::shared_ptr<warpstep::Graph> createGraph(warpstep::Stream& origin) override;
  std::shared_ptr<warpstep::Stream> wrapStream(cudaStream_t handle);

  // Streams that only wait on behalf of others, so that no stream of the user's is held up.
  // Callbacks take an idle one if they can, or they would wait for one another.
  cudaStream_t callbackStream();
  cudaStream_t freeingStream() const { return freeing_; }

  // matmul's cuBLAS handle and plans, made on first use.
  std::shared_ptr<void> blas;

 private:
  std::shared_ptr<warpstep::Stream> newStream() override;
  std::shared_ptr<Buffer> newBuffer(warpstep::Stream& stream, size_t bytes) override;
  std::string describeRoom() const override;

  const Properties properties_;
  MemoryPool pool_;
  std::vector<cudaStream_t> callbacks_;
  const cudaStream_t freeing_;
};

}  // namespace warpstep::cuda
