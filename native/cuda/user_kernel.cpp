#include "cuda/user_kernel.h"

#include <map>
#include <mutex>

#include "cuda/libraries/loader.h"
#include "cuda/runtime/driver.h"

namespace warpstep::cuda {
namespace {

struct Modules {
  PFN_cuModuleLoadData_v2000 loadData;
  PFN_cuModuleGetFunction_v2000 getFunction;
  PFN_cuFuncGetAttribute_v2020 getAttribute;
  PFN_cuFuncSetAttribute_v9000 setAttribute;
  PFN_cuLaunchKernel_v4000 launch;
  std::mutex mutex;
  // By device and image, so that defining a kernel again, or in another thread, loads nothing more.
  std::map<std::pair<int, std::string>, CUmodule> loaded;

  Modules() {
    const Library driver("The NVIDIA driver", {}, {"libcuda.so.1"}, "Install it");
    driver.bind(loadData, "cuModuleLoadData");
    driver.bind(getFunction, "cuModuleGetFunction");
    driver.bind(getAttribute, "cuFuncGetAttribute");
    driver.bind(setAttribute, "cuFuncSetAttribute");
    driver.bind(launch, "cuLaunchKernel");
  }
};

// Never destroyed: workers may still launch while the process exits.
Modules& modules() {
  static Modules& instance = *new Modules;
  return instance;
}

int attributeOf(CUfunction function, CUfunction_attribute attribute) {
  int value = 0;
  Driver::load().check(modules().getAttribute(&value, attribute, function));
  return value;
}

}  // namespace

UserKernel::UserKernel(int device, const std::string& image, const std::string& symbol, std::string name)
    : device_(device), name_(std::move(name)) {
  // Unlike activate, this always makes the device's context current, which the driver's calls need.
  check(cudaSetDevice(device));
  const std::lock_guard lock(modules().mutex);
  CUmodule& module = modules().loaded[{device, image}];
  if (!module) Driver::load().check(modules().loadData(&module, image.c_str()));
  Driver::load().check(modules().getFunction(&function_, module, symbol.c_str()));
}

void UserKernel::launch(Stream& stream, const Grid& grid, void** arguments) const {
  require(stream.device().index() == device_, "the kernel and the stream are on different devices");
  activate(device_);
  const auto refuse = [&](const std::string& problem) { throw Error("ERR_INVALID_ARGUMENT", name_ + ": " + problem); };
  const auto& [blocks, threads, sharedBytes] = grid;
  constexpr auto kShared = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
  if (sharedBytes > 0 && sharedBytes > attributeOf(function_, kShared) &&
      modules().setAttribute(function_, kShared, sharedBytes) != CUDA_SUCCESS)
    refuse("expected sharedBytes to fit in a block of this GPU, got " + std::to_string(sharedBytes));

  const CUresult status = modules().launch(function_, blocks[0], blocks[1], blocks[2], threads[0], threads[1],
                                           threads[2], sharedBytes, stream.handle(), arguments, nullptr);
  if (status == CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES) {
    refuse("expected at most " + std::to_string(attributeOf(function_, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)) +
           " threads in a block, for the registers that it uses, got " +
           std::to_string(threads[0] * threads[1] * threads[2]));
  }
  Driver::load().check(status);
}

}  // namespace warpstep::cuda
