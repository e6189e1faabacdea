// The second step of a column sum. Its order is fixed, so results repeat from run to run.

#include "common.cuh"

namespace te {
namespace {

constexpr int kThreadsDown = 128;
constexpr int kThreadsAcross = 8;

__global__ void __launch_bounds__(kThreadsDown* kThreadsAcross)
    ColumnSumKernel(ColumnSum first, ColumnSum second, int64_t rows, int64_t cols) {
  __shared__ float4 partials[kThreadsDown][kThreadsAcross];
  const ColumnSum job = blockIdx.y == 0 ? first : second;
  const int64_t quad = int64_t{blockIdx.x} * kThreadsAcross + threadIdx.x, quads = cols / 4;
  const auto add = [](float4 a, float4 b) {
    return float4{a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
  };

  float4 sum = {};
#pragma unroll 4
  for (int64_t row = threadIdx.y; row < rows && quad < quads; row += blockDim.y) {
    sum = add(sum, reinterpret_cast<const float4*>(job.partial)[row * quads + quad]);
  }
  for (unsigned half = blockDim.y / 2; half > 0; half /= 2) {
    if (threadIdx.y >= half && threadIdx.y < 2 * half) partials[threadIdx.y][threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.y < half) sum = add(sum, partials[threadIdx.y + half][threadIdx.x]);
  }
  if (threadIdx.y == 0 && quad < quads) reinterpret_cast<float4*>(job.total)[quad] = sum;
}

}  // namespace

cudaError_t LaunchColumnSums(ColumnSum first, ColumnSum second, int64_t rows, int64_t cols,
                             cudaStream_t stream) {
  if (!first.total) std::swap(first, second);
  if (!first.total) return cudaSuccess;
  const dim3 grid(CeilDiv(cols / 4, kThreadsAcross), second.total ? 2 : 1);
  const dim3 block(kThreadsAcross, rows > 256 ? kThreadsDown : rows > 16 ? kThreadsDown / 4 : 4);
  ColumnSumKernel<<<grid, block, 0, stream>>>(first, second, rows, cols);
  return cudaGetLastError();
}

}  // namespace te
