// The part of cuBLAS's Lt interface that matmul uses. It is the same in versions 12 and 13, so the build needs neither
// the headers nor the library.
#pragma once

#include <cuda_runtime_api.h>
#include <library_types.h>

#include "cuda/libraries/loader.h"

namespace warpstep::cuda {

struct Blas {
  static constexpr int kCompute32F = 68, kCompute64F = 70, kAllocationFailed = 3;
  enum OperationAttribute { kTransposeA = 3, kTransposeB = 4, kEpilogue = 7, kBiasPointer = 8 };
  enum LayoutAttribute { kBatchCount = 5, kBatchStride = 6 };
  enum Preference {
    kMaxWorkspaceBytes = 1,
    kReductionSchemes = 3,
    kAlignmentA = 5,
    kAlignmentB,
    kAlignmentC,
    kAlignmentD
  };
  static constexpr uint32_t kReduceInComputeType = 2, kAddBias = 4;

  struct Choice {
    uint64_t algorithm[8];
    size_t workspaceBytes;
    int state;
    float waves;
    int reserved[4];
  };
  using Destroy = int(void*);
  using SetAttribute = int(void*, int attribute, const void* value, size_t bytes);

  size_t (*getVersion)();
  const char* (*statusName)(int);
  int (*create)(void**);
  int (*createOperation)(void**, int computeType, cudaDataType scaleType);
  int (*createLayout)(void**, cudaDataType, uint64_t rows, uint64_t columns, int64_t stride);
  int (*createPreference)(void**);
  Destroy *destroyOperation, *destroyLayout, *destroyPreference;
  SetAttribute *setOperation, *setLayout, *setPreference;
  int (*choose)(void* handle, void* operation, void* a, void* b, void* c, void* d, void* preference, int wanted,
                Choice*, int* found);
  int (*multiply)(void* handle, void* operation, const void* alpha, const void* a, void* aLayout, const void* b,
                  void* bLayout, const void* beta, const void* c, void* cLayout, void* d, void* dLayout,
                  const void* algorithm, void* workspace, size_t workspaceBytes, cudaStream_t);

  static const Blas& load() {
    static const Blas loaded;
    return loaded;
  }

  void check(int status) const {
    if (status == 0) return;
    throw Error(status == kAllocationFailed ? "ERR_OUT_OF_MEMORY" : "ERR_CUDA",
                std::string("matmul: ") + statusName(status));
  }

 private:
  Blas() {
    Library::Names names;
    for (int major : libraries::usableCudaMajors()) names.push_back("libcublasLt.so." + std::to_string(major));
    const Library library("cuBLAS, which matmul needs on a GPU,", Library::fromEnvironment("WARPSTEP_CUBLAS"), names,
                          "Run `npx warpstep setup`, or install libcublas 12 or 13 from NVIDIA or conda-forge");
    library.bind(getVersion, "cublasLtGetVersion");
    library.bind(statusName, "cublasLtGetStatusName");
    library.bind(create, "cublasLtCreate");
    library.bind(createOperation, "cublasLtMatmulDescCreate");
    library.bind(createLayout, "cublasLtMatrixLayoutCreate");
    library.bind(createPreference, "cublasLtMatmulPreferenceCreate");
    library.bind(destroyOperation, "cublasLtMatmulDescDestroy");
    library.bind(destroyLayout, "cublasLtMatrixLayoutDestroy");
    library.bind(destroyPreference, "cublasLtMatmulPreferenceDestroy");
    library.bind(setOperation, "cublasLtMatmulDescSetAttribute");
    library.bind(setLayout, "cublasLtMatrixLayoutSetAttribute");
    library.bind(setPreference, "cublasLtMatmulPreferenceSetAttribute");
    library.bind(choose, "cublasLtMatmulAlgoGetHeuristic");
    library.bind(multiply, "cublasLtMatmul");
  }
};

}  // namespace warpstep::cuda
