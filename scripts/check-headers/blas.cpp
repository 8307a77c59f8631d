#include <cublasLt.h>

#include "cuda/libraries/blas.h"
#include "same.h"

SAME(Blas::kCompute32F, CUBLAS_COMPUTE_32F);
SAME(Blas::kCompute64F, CUBLAS_COMPUTE_64F);
SAME(Blas::kAllocationFailed, CUBLAS_STATUS_ALLOC_FAILED);

SAME(Blas::kTransposeA, CUBLASLT_MATMUL_DESC_TRANSA);
SAME(Blas::kTransposeB, CUBLASLT_MATMUL_DESC_TRANSB);
SAME(Blas::kEpilogue, CUBLASLT_MATMUL_DESC_EPILOGUE);
SAME(Blas::kBiasPointer, CUBLASLT_MATMUL_DESC_BIAS_POINTER);
SAME(Blas::kBatchCount, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT);
SAME(Blas::kBatchStride, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET);
SAME(Blas::kMaxWorkspaceBytes, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES);
SAME(Blas::kReductionSchemes, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK);
SAME(Blas::kAlignmentA, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES);
SAME(Blas::kAlignmentB, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES);
SAME(Blas::kAlignmentC, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES);
SAME(Blas::kAlignmentD, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES);
SAME(Blas::kReduceInComputeType, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
SAME(Blas::kAddBias, CUBLASLT_EPILOGUE_BIAS);

SAME(sizeof(Blas::Choice), sizeof(cublasLtMatmulHeuristicResult_t));
SAME_FIELD(Blas::Choice, algorithm, cublasLtMatmulHeuristicResult_t, algo);
SAME_FIELD(Blas::Choice, workspaceBytes, cublasLtMatmulHeuristicResult_t, workspaceSize);
SAME_FIELD(Blas::Choice, state, cublasLtMatmulHeuristicResult_t, state);
SAME_FIELD(Blas::Choice, waves, cublasLtMatmulHeuristicResult_t, wavesCount);
