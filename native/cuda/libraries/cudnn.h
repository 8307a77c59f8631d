// The part of cuDNN 9's backend (graph) API that convolution uses, so that the build needs neither its headers nor the
// library.
#pragma once

#include <cuda_runtime_api.h>

#include "cuda/libraries/loader.h"

namespace warpstep::cuda {

struct Cudnn {
  enum class Kind {
    Pointwise = 0,
    Convolution = 1,
    Engine = 2,
    EngineConfig = 3,
    Heuristics = 4,
    Plan = 5,
    ForwardOperation = 10,
    FilterGradientOperation = 11,
    DataGradientOperation = 12,
    PointwiseOperation = 13,
    Graph = 15,
    VariantPack = 16,
    Tensor = 17,
  };
  enum class Type {
    Handle = 0,
    DataType = 1,
    Boolean = 2,
    Int64 = 3,
    Float = 4,
    Double = 5,
    Pointer = 6,
    ConvolutionMode = 7,
    HeuristicsMode = 8,
    NanPropagation = 10,
    NumericalNote = 11,
    PointwiseMode = 14,
    Descriptor = 15,
    BehaviorNote = 19,
  };
  enum class Attribute {
    PointwiseMode = 0,
    PointwisePrecision = 1,
    PointwiseNanPropagation = 2,
    ConvolutionPrecision = 100,
    ConvolutionMode = 101,
    Dilations = 102,
    FilterStrides = 103,
    PostPaddings = 104,
    PrePaddings = 105,
    SpatialDims = 106,
    HeuristicsMode = 200,
    HeuristicsGraph = 201,
    HeuristicsResults = 202,
    ConfigEngine = 300,
    PlanHandle = 400,
    PlanConfig = 401,
    PlanWorkspaceBytes = 402,
    ForwardAlpha = 700,
    ForwardBeta = 701,
    ForwardConvolution = 702,
    ForwardW = 703,
    ForwardX = 704,
    ForwardY = 705,
    DataGradientAlpha = 706,
    DataGradientBeta = 707,
    DataGradientConvolution = 708,
    DataGradientW = 709,
    DataGradientDx = 710,
    DataGradientDy = 711,
    FilterGradientAlpha = 712,
    FilterGradientBeta = 713,
    FilterGradientConvolution = 714,
    FilterGradientDw = 715,
    FilterGradientX = 716,
    FilterGradientDy = 717,
    PointwiseDescriptor = 750,
    PointwiseX = 751,
    PointwiseB = 752,
    PointwiseY = 753,
    GraphHandle = 800,
    GraphOperations = 801,
    TensorAlignment = 900,
    TensorDataType = 901,
    TensorDimensions = 902,
    TensorStrides = 903,
    TensorId = 906,
    TensorIsVirtual = 907,
    PackIds = 1000,
    PackPointers = 1001,
    PackWorkspace = 1003,
    EngineNumericalNotes = 1303,
    EngineBehaviorNotes = 1305,
  };
  enum class DataType { Float = 0, Double = 1, Half = 2, BFloat16 = 9 };
  enum class NumericalNote {
    TensorCore = 0,
    DownConvertInputs = 1,
    ReducedPrecisionReduction = 2,
    Fft = 3,
    Nondeterministic = 4,
    Winograd = 5,
  };
  enum class BehaviorNote { RuntimeCompilation = 0 };
  enum class HeuristicsMode { Fallback = 2, A = 3 };
  enum class PointwiseMode { Add = 0, Relu = 100 };
  static constexpr int kCrossCorrelation = 1, kPropagateNan = 1;
  static constexpr int kHostAllocationFailed = 4003, kDeviceAllocationFailed = 4004;

  size_t (*getVersion)();
  const char* (*getErrorString)(int);
  void (*getLastErrorString)(char* message, size_t bytes);
  int (*create)(void** handle);
  int (*setStream)(void* handle, cudaStream_t);
  int (*createDescriptor)(Kind, void**);
  int (*destroyDescriptor)(void*);
  int (*setAttribute)(void*, Attribute, Type, int64_t count, const void* values);
  int (*getAttribute)(void*, Attribute, Type, int64_t most, int64_t* count, void* values);
  int (*finalize)(void*);
  int (*execute)(void* handle, void* plan, void* variantPack);

  static const Cudnn& load() {
    static const Cudnn loaded;
    return loaded;
  }

  void check(int status) const {
    if (status == 0) return;
    char detail[512] = "";
    getLastErrorString(detail, sizeof detail);
    throw Error(status == kHostAllocationFailed || status == kDeviceAllocationFailed ? "ERR_OUT_OF_MEMORY" : "ERR_CUDA",
                std::string("conv2d: cuDNN failed with ") + getErrorString(status) + ". " + detail);
  }

 private:
  static int cudaMajorOf(const Library& library) {
    size_t (*getCudartVersion)() = nullptr;
    library.bind(getCudartVersion, "cudnnGetCudartVersion");
    return int(getCudartVersion() / 1000);
  }

  // The builds for CUDA 12 and 13 have one soname.
  static std::string objectionTo(const Library& library) {
    // The front library finds its parts by name, which fails outside the system's path unless they are loaded.
    library.preloadParts("libcudnn_graph.so.9");
    const int major = cudaMajorOf(library);
    for (const int usable : libraries::usableCudaMajors()) {
      if (usable == major) return "";
    }
    return "it is built for CUDA " + std::to_string(major) + ", which this driver cannot run";
  }

  Cudnn() {
    const Library library(
        "cuDNN 9, which conv2d needs on a GPU,", Library::fromEnvironment("WARPSTEP_CUDNN"), {"libcudnn.so.9"},
        "Run `npx warpstep setup`, install conda-forge's libcudnn or pip's nvidia-cudnn-cu12 or -cu13", objectionTo);
    const std::string major = std::to_string(cudaMajorOf(library));
    library.preload({"libcublasLt.so." + major});
    if (const auto compiler = library.preload({"libnvrtc.so." + major}))
      compiler->preloadParts("libnvrtc-builtins.so.*");
    for (const char* part : {"libcudnn_engines_*.so.9", "libcudnn_heuristic.so.9"}) library.preloadParts(part);
    library.bind(getVersion, "cudnnGetVersion");
    library.bind(getErrorString, "cudnnGetErrorString");
    library.bind(getLastErrorString, "cudnnGetLastErrorString");
    library.bind(create, "cudnnCreate");
    library.bind(setStream, "cudnnSetStream");
    library.bind(createDescriptor, "cudnnBackendCreateDescriptor");
    library.bind(destroyDescriptor, "cudnnBackendDestroyDescriptor");
    library.bind(setAttribute, "cudnnBackendSetAttribute");
    library.bind(getAttribute, "cudnnBackendGetAttribute");
    library.bind(finalize, "cudnnBackendFinalize");
    library.bind(execute, "cudnnBackendExecute");
  }
};

}  // namespace warpstep::cuda
