// The part of cuBLAS that the emulated GPU provides. It is used only where NVIDIA's own header is missing.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime_api.h>
#include <library_types.h>

typedef struct cublasContext* cublasHandle_t;
typedef enum { CUBLAS_STATUS_SUCCESS = 0, CUBLAS_STATUS_INVALID_VALUE = 7 } cublasStatus_t;
typedef enum { CUBLAS_OP_N, CUBLAS_OP_T, CUBLAS_OP_C } cublasOperation_t;
typedef enum {
  CUBLAS_DEFAULT_MATH,
  CUBLAS_TENSOR_OP_MATH,
  CUBLAS_PEDANTIC_MATH,
  CUBLAS_TF32_TENSOR_OP_MATH
} cublasMath_t;
typedef enum { CUBLAS_GEMM_DEFAULT = -1, CUBLAS_GEMM_DEFAULT_TENSOR_OP = 99 } cublasGemmAlgo_t;
typedef enum {
  CUBLAS_COMPUTE_16F = 64,
  CUBLAS_COMPUTE_32F = 68,
  CUBLAS_COMPUTE_64F = 70,
  CUBLAS_COMPUTE_32I = 72,
  CUBLAS_COMPUTE_32F_FAST_16F = 74,
  CUBLAS_COMPUTE_32F_FAST_16BF = 75,
  CUBLAS_COMPUTE_32F_FAST_TF32 = 77,
} cublasComputeType_t;

#define cublasCreate cublasCreate_v2
#define cublasDestroy cublasDestroy_v2
#define cublasSetStream cublasSetStream_v2
#define cublasGetStream cublasGetStream_v2
#define cublasSgemm cublasSgemm_v2
#define cublasDgemm cublasDgemm_v2

#define HARNESS_PRODUCT cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int
#define HARNESS_GEMM(PLAIN, BATCHED, T)                                                                 \
  cublasStatus_t PLAIN(HARNESS_PRODUCT, const T*, const T*, int, const T*, int, const T*, T*, int);     \
  cublasStatus_t BATCHED(HARNESS_PRODUCT, const T*, const T*, int, long long, const T*, int, long long, \
                         const T*, T*, int, long long, int);

extern "C" {
cublasStatus_t cublasCreate(cublasHandle_t*);
cublasStatus_t cublasDestroy(cublasHandle_t);
cublasStatus_t cublasSetStream(cublasHandle_t, cudaStream_t);
cublasStatus_t cublasGetStream(cublasHandle_t, cudaStream_t*);
cublasStatus_t cublasSetMathMode(cublasHandle_t, cublasMath_t);
HARNESS_GEMM(cublasSgemm, cublasSgemmStridedBatched, float)
HARNESS_GEMM(cublasDgemm, cublasDgemmStridedBatched, double)
HARNESS_GEMM(cublasHgemm, cublasHgemmStridedBatched, __half)
// The type to compute in may be given as a `cublasComputeType_t` or as a `cudaDataType`.
cublasStatus_t cublasGemmEx(HARNESS_PRODUCT, const void*, const void*, cudaDataType, int, const void*,
                            cudaDataType, int, const void*, void*, cudaDataType, int, int, cublasGemmAlgo_t);
cublasStatus_t cublasGemmStridedBatchedEx(HARNESS_PRODUCT, const void*, const void*, cudaDataType, int,
                                          long long, const void*, cudaDataType, int, long long, const void*,
                                          void*, cudaDataType, int, long long, int, int, cublasGemmAlgo_t);
}
