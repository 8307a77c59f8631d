#pragma once

#include <array>

#include "cuda/runtime/stream.h"

struct CUfunc_st;

namespace warpstep::cuda {

// A user's compiled kernel on one device. Its code stays loaded, since queued work and graphs may still run it.
class UserKernel final : public Object {
 public:
  struct Grid {
    std::array<unsigned, 3> blocks, threads;
    int sharedBytes;
  };

  // `image` is a cubin, or PTX.
  UserKernel(int device, const std::string& image, const std::string& symbol, std::string name);

  void launch(Stream& stream, const Grid& grid, void** arguments) const;

 private:
  const int device_;
  const std::string name_;
  CUfunc_st* function_;
};

}  // namespace warpstep::cuda
