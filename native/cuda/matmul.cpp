// cuBLAS, loaded on first use. The few declarations below are the same in versions 12 and 13, so the build needs
// neither its headers nor the library.
#include "core/ops/matmul.h"

#include <library_types.h>

#include "core/library.h"
#include "cuda/runtime/stream.h"

namespace warpstep {
namespace cuda {
namespace {

constexpr int kSuccess = 0, kAllocationFailed = 3;
constexpr int kCompute32F = 68, kCompute64F = 70, kDefaultAlgorithm = -1;
constexpr int kDisallowReducedPrecisionReduction = 16;
constexpr int64_t kWorkspaceBytes = 32 << 20;

struct Blas {
  int (*create)(void**);
  int (*destroy)(void*);
  int (*getProperty)(libraryPropertyType, int*);
  const char* (*statusName)(int);
  int (*setMathMode)(void*, int);
  int (*setStream)(void*, cudaStream_t);
  int (*setWorkspace)(void*, void*, size_t);
  int (*gemm)(void*, int transposeA, int transposeB, int m, int n, int k, const void* alpha, const void* a, cudaDataType,
              int aStride, const void* b, cudaDataType, int bStride, const void* beta, void* c, cudaDataType, int cStride,
              int computeType, int algorithm);

  Blas() {
    // cuBLAS 13 does not run on an older driver; cuBLAS 12 runs on any.
    int driver = 0;
    cudaDriverGetVersion(&driver);
    std::vector<std::string> names;
    for (const std::string folder : {"", "/usr/local/cuda/lib64/"}) {
      if (driver == 0 || driver >= 13000) names.push_back(folder + "libcublas.so.13");
      names.push_back(folder + "libcublas.so.12");
    }
    const Library library("cuBLAS, which matmul needs on a GPU,", "WARPSTEP_CUBLAS", names,
                          "Install libcublas 12 or 13 (NVIDIA's libcublas-12-9 package, or conda-forge's libcublas)");
    library.bind(create, "cublasCreate_v2");
    library.bind(destroy, "cublasDestroy_v2");
    library.bind(getProperty, "cublasGetProperty");
    library.bind(statusName, "cublasGetStatusName");
    library.bind(setMathMode, "cublasSetMathMode");
    library.bind(setStream, "cublasSetStream_v2");
    library.bind(setWorkspace, "cublasSetWorkspace_v2");
    library.bind(gemm, "cublasGemmEx");
  }

  void check(int status) const {
    if (status == kSuccess) return;
    throw Error(status == kAllocationFailed ? "ERR_OUT_OF_MEMORY" : "ERR_CUDA", std::string("matmul: ") + statusName(status));
  }
};

const Blas& blas() {
  static const Blas loaded;
  return loaded;
}

void* handleFor(Device& device) {
  if (!device.blas) {
    void* handle = nullptr;
    blas().check(blas().create(&handle));
    device.blas = {handle, blas().destroy};
    blas().check(blas().setMathMode(handle, kDisallowReducedPrecisionReduction));
  }
  return device.blas.get();
}

cudaDataType typeOf(Dense matrix) {
  if (matrix.dtype == DType::Float64) return CUDA_R_64F;
  return matrix.dtype == DType::Float32 ? CUDA_R_32F : matrix.dtype == DType::Float16 ? CUDA_R_16F : CUDA_R_16BF;
}

}  // namespace

int blasVersion() {
  int version = 0;
  for (const auto part : {MAJOR_VERSION, MINOR_VERSION, PATCH_LEVEL}) {
    int value = 0;
    blas().check(blas().getProperty(part, &value));
    version = version * 100 + value;
  }
  return version;
}

}  // namespace cuda

void Matmul::runOnCuda(cuda::Stream& stream) const {
  using namespace cuda;
  void* handle = handleFor(stream.gpu());
  // Setting the stream resets the workspace. One of our own keeps cuBLAS from allocating inside a graph.
  blas().check(blas().setStream(handle, stream.handle()));
  blas().check(blas().setWorkspace(handle, stream.scratch<char>(kWorkspaceBytes), kWorkspaceBytes));
  const bool wide = a.dtype == DType::Float64;
  const double doubles[] = {1, accumulate ? 1.0 : 0.0};
  const float floats[] = {1, accumulate ? 1.f : 0.f};
  const auto factor = [&](int i) { return wide ? static_cast<const void*>(doubles + i) : floats + i; };
  // cuBLAS is column-major, where the same memory reads as outᵀ = bᵀ aᵀ.
  blas().check(blas().gemm(handle, b.transposed, a.transposed, int(n), int(m), int(k), factor(0), b.data, typeOf(b),
                           int(b.transposed ? k : n), a.data, typeOf(a), int(a.transposed ? m : k), factor(1), out.data,
                           typeOf(out), int(n), wide ? kCompute64F : kCompute32F, kDefaultAlgorithm));
}

}  // namespace warpstep
