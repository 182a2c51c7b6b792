"""CUDA C++ as projects write it, checked against torch. It passes on a GPU too: `python cuda_features.py`."""

import torch
from torch.utils.cpp_extension import load_inline

SOURCE = r"""
#include <ATen/cuda/CUDAContext.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cublas_v2.h>
#include <cuda_fp8.h>
#include <cuda_pipeline.h>
#include <ATen/cuda/Atomic.cuh>
#include <cub/cub.cuh>
namespace cg = cooperative_groups;
using torch::Tensor;
#define F(t) (t).data_ptr<float>()

__constant__ float weights[3];
__device__ unsigned finished = 0;
__device__ __noinline__ float polynomial(float x, const float* terms) { return (terms[2] * x + terms[1]) * x + terms[0]; }

__global__ void mathematics_kernel(const float* x, float* y) {
  float v = x[threadIdx.x];
  y[threadIdx.x] = polynomial(v, weights) + sinf(v * 1e6f) + erff(v) + powf(fabsf(v), 1.5f) + float(log1p(fabs(double(v))));
  if (threadIdx.x == 3) printf("thread %d says %s %.1f\n", threadIdx.x, "hello", 2.5);
}
Tensor mathematics(Tensor x) {
  c10::cuda::CUDAGuard guard(x.device());
  const float given[] = {1, 2, 3};
  C10_CUDA_CHECK(cudaMemcpyToSymbol(weights, given, sizeof(given)));
  auto y = torch::empty_like(x);
  mathematics_kernel<<<1, x.numel(), 0, at::cuda::getCurrentCUDAStream()>>>(F(x), F(y));
  return y;
}

std::vector<Tensor> sorted_and_summed(Tensor x) {
  auto sorted = torch::empty_like(x), sums = torch::empty_like(x);
  size_t bytes = 0;
  cub::DeviceRadixSort::SortKeys(nullptr, bytes, F(x), F(sorted), int(x.numel()));
  auto room = c10::cuda::CUDACachingAllocator::get()->allocate(bytes);
  C10_CUDA_CHECK(cub::DeviceRadixSort::SortKeys(room.get(), bytes, F(x), F(sorted), int(x.numel())));
  void* more = nullptr;
  cub::DeviceScan::InclusiveSum(more, bytes, F(x), F(sums), int(x.numel()));
  cudaMalloc(&more, bytes);
  C10_CUDA_CHECK(cub::DeviceScan::InclusiveSum(more, bytes, F(x), F(sums), int(x.numel())));
  cudaFree(more);
  return {sorted, sums};
}

__global__ void last_block_kernel(const float* x, float* parts, float* total, at::Half* in_half) {
  extern __shared__ float staged[];
  __shared__ bool is_last;
  __pipeline_memcpy_async(&staged[threadIdx.x], &x[blockIdx.x * 32 + threadIdx.x], 4);
  __pipeline_commit();
  __pipeline_wait_prior(0);
  float sum = cg::reduce(cg::tiled_partition<32>(cg::this_thread_block()), staged[threadIdx.x], cg::plus<float>());
  gpuAtomicAdd(in_half, at::Half(float(__nv_fp8_e4m3(1.05f))));
  if (threadIdx.x == 0) {
    parts[blockIdx.x] = sum;
    __threadfence();
    is_last = atomicInc(&finished, gridDim.x - 1) == gridDim.x - 1;
  }
  __syncthreads();
  if (is_last) atomicAdd(total, threadIdx.x < gridDim.x ? parts[threadIdx.x] : 0);
}
std::vector<Tensor> totals(Tensor x) {
  auto parts = x.new_empty({x.numel() / 32}), total = x.new_zeros({}), in_half = x.new_zeros({2}, torch::kHalf);
  C10_CUDA_CHECK(cudaFuncSetAttribute(last_block_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, 60000));
  last_block_kernel<<<parts.numel(), 32, 60000>>>(F(x), F(parts), F(total), in_half.data_ptr<at::Half>());
  return {total, in_half};
}

Tensor product(Tensor a, Tensor b) {
  auto c = a.new_empty({a.size(0), b.size(0)});
  const float one = 1, zero = 0;
  const int m = b.size(0), n = a.size(0), k = a.size(1);
  auto handle = at::cuda::getCurrentCUDABlasHandle();
  if (a.scalar_type() == torch::kFloat) {
    cublasSgemm(handle, CUBLAS_OP_T, CUBLAS_OP_N, m, n, k, &one, F(b), k, F(a), k, &zero, F(c), m);
  } else {
    cublasGemmEx(handle, CUBLAS_OP_T, CUBLAS_OP_N, m, n, k, &one, b.data_ptr(), CUDA_R_16F, k, a.data_ptr(), CUDA_R_16F,
                 k, &zero, c.data_ptr(), CUDA_R_16F, m, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
  }
  return c;
}

__global__ void add_kernel(const float* x, float* y) { y[threadIdx.x] += x[threadIdx.x]; }
Tensor copied_aside(Tensor x) {
  static cudaStream_t side = nullptr;
  static cudaEvent_t event;
  if (!side) {
    cudaStreamCreateWithFlags(&side, cudaStreamNonBlocking);
    cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
  }
  auto y = torch::empty_like(x);
  cudaStream_t mine = at::cuda::getCurrentCUDAStream();
  cudaMemsetAsync(F(y), 0, y.nbytes(), mine);
  cudaEventRecord(event, mine);
  cudaStreamWaitEvent(side, event);
  add_kernel<<<1, x.numel(), 0, side>>>(F(x), F(y));
  cudaEventRecord(event, side);
  cudaStreamWaitEvent(mine, event);
  return y;
}

std::vector<int64_t> facts() {
  auto* generator = at::get_generator_or_default<at::CUDAGeneratorImpl>(std::nullopt, at::cuda::detail::getDefaultCUDAGenerator());
  generator->philox_cuda_state(8);
  auto state = generator->philox_cuda_state(4);
  return {at::cuda::getCurrentDeviceProperties()->multiProcessorCount, int64_t(state.seed_.val), int64_t(state.offset_.val)};
}
"""
DECLARATIONS = """
using torch::Tensor;
Tensor mathematics(Tensor), copied_aside(Tensor); std::vector<Tensor> sorted_and_summed(Tensor), totals(Tensor);
Tensor product(Tensor, Tensor); std::vector<int64_t> facts();
"""
FUNCTIONS = ["mathematics", "sorted_and_summed", "totals", "product", "copied_aside", "facts"]

extension = load_inline("features", DECLARATIONS, SOURCE, functions=FUNCTIONS, extra_ldflags=["-lcublas"])
x = torch.randn(20_000, device="cuda")
v = x[:64].double()
expected = 3 * v * v + 2 * v + 1 + (x[:64] * 1e6).double().sin() + v.erf() + v.abs() ** 1.5 + v.abs().log1p()
torch.testing.assert_close(extension.mathematics(x[:64]), expected.float())
torch.testing.assert_close(extension.sorted_and_summed(x), [x.sort().values, x.cumsum(0)], atol=1e-3, rtol=0)
for _ in range(2):
    total, count = extension.totals(x[:640])
    torch.testing.assert_close(total, x[:640].sum(), atol=1e-4, rtol=0)
    assert count.tolist() == [640, 0]
for dtype in (torch.float32, torch.float16):
    a, b = x[:60].view(4, 15).to(dtype), x[60:150].view(6, 15).to(dtype)
    torch.testing.assert_close(extension.product(a, b), (a.double() @ b.double().T).to(dtype))
assert torch.equal(extension.copied_aside(x[:8]), x[:8])
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    result = extension.copied_aside(x[:8]) * 2
x.fill_(3)
graph.replay()
assert result.tolist() == [6] * 8
torch.manual_seed(5)
assert extension.facts() == [torch.cuda.get_device_properties().multi_processor_count, 5, 8]
