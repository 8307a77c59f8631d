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
  std::shared_ptr<warpstep::Graph> createGraph(warpstep::Stream& origin) override;
  std::shared_ptr<warpstep::Stream> wrapStream(cudaStream_t handle);

  // A stream that only waits on behalf of others, so that no stream of the user's is held up. It is an idle one if
  // possible, or callbacks would wait for one another.
  cudaStream_t callbackStream();

  // matmul's cuBLAS plans, made on first use.
  std::shared_ptr<void> blas;

 private:
  std::shared_ptr<warpstep::Stream> newStream() override;
  void* newBlock(warpstep::Stream& stream, size_t size, bool lastResort) override;
  void freeBlocks(std::vector<Block> blocks, const std::vector<warpstep::Stream*>& users) override;
  std::shared_ptr<void> reserveAddresses(size_t bytes) override;
  std::shared_ptr<void> mapPages(char* address, size_t bytes, bool lastResort) override;
  void trim() override;
  size_t heldBytes() override { return pool_.reservedBytes() + mappedBytes(); }
  std::string describeRoom() const override;

  const Properties properties_;
  MemoryPool pool_;
  std::vector<cudaStream_t> callbacks_;
  // Frees the blocks that no one stream has waited for every use of.
  const cudaStream_t freeing_;
};

}  // namespace warpstep::cuda
