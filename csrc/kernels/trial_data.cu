#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "trial_data.h"

namespace te {
namespace {

constexpr int kThreads = 256, kBlocks = 1024;

// SplitMix64's output for this place in the sequence. It is one-to-one in `seed`.
__device__ uint64_t Hash(uint64_t seed, uint64_t place) {
  uint64_t x = seed + (place + 1) * 0x9E3779B97F4A7C15;
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

template <class T>
__global__ void NormalKernel(T* data, int64_t count, float mean, float deviation, uint64_t seed) {
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < count; i += kBlocks * kThreads) {
    // The Box-Muller transform, of two uniform values in (0, 1].
    const uint64_t bits = Hash(seed, i);
    const float u = ((bits >> 40) + 1) * 0x1p-24f, v = ((bits & 0xFFFFFF) + 1) * 0x1p-24f;
    data[i] = T(mean + deviation * sqrtf(fabsf(2 * __logf(u))) * cospif(2 * v));
  }
}

__global__ void DigestKernel(const uint64_t* words, int64_t count, unsigned long long* digest) {
  uint64_t sum = 0;
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < count; i += kBlocks * kThreads) {
    sum += Hash(words[i], i);
  }
  for (int lanes = 16; lanes; lanes /= 2) sum += __shfl_xor_sync(~0u, sum, lanes);
  if (threadIdx.x % 32 == 0) atomicAdd(digest, sum);
}

}  // namespace

cudaError_t LaunchNormal(void* data, TrialType type, int64_t count, float mean, float deviation,
                         uint64_t seed, cudaStream_t stream) {
  const auto launch = [&](auto* typed) {
    NormalKernel<<<kBlocks, kThreads, 0, stream>>>(typed, count, mean, deviation, seed);
    return cudaGetLastError();
  };
  switch (type) {
    case TrialType::kE4M3:
      return launch(static_cast<__nv_fp8_e4m3*>(data));
    case TrialType::kE5M2:
      return launch(static_cast<__nv_fp8_e5m2*>(data));
    case TrialType::kBF16:
      return launch(static_cast<__nv_bfloat16*>(data));
    case TrialType::kF16:
      return launch(static_cast<__half*>(data));
    default:
      return launch(static_cast<float*>(data));
  }
}

cudaError_t LaunchDigest(const uint64_t* words, int64_t count, uint64_t* digest,
                         cudaStream_t stream) {
  DigestKernel<<<kBlocks, kThreads, 0, stream>>>(words, count,
                                                 reinterpret_cast<unsigned long long*>(digest));
  return cudaGetLastError();
}

}  // namespace te
