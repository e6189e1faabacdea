// Random operands for timing a GEMM, and a digest of its result.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace te {

enum class TrialType { kE4M3, kE5M2, kBF16, kF16, kF32 };

// Normal values, which depend only on the seed and their place.
cudaError_t LaunchNormal(void* data, TrialType type, int64_t count, float mean, float deviation,
                         uint64_t seed, cudaStream_t stream);
// Adds a hash of each word and its place to `digest`.
cudaError_t LaunchDigest(const uint64_t* words, int64_t count, uint64_t* digest,
                         cudaStream_t stream);

}  // namespace te
