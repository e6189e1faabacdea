// Wide loads and stores, rounding, and the reductions and launch helpers that kernels share.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <cmath>
#include <type_traits>

#include "launch.h"

namespace te {

constexpr int kLanes = 8;
constexpr unsigned kFullWarp = 0xffffffffu;
using Floats = float[kLanes];

__host__ __device__ constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Eight consecutive elements, moved in 128-bit accesses.
template <class T>
struct alignas(16) Vec {
  static constexpr int kWords = sizeof(T) * kLanes / 4;
  uint32_t words[kWords];

  __device__ static Vec Load(const void* base, int64_t offset) {
    const uint4* from = reinterpret_cast<const uint4*>(static_cast<const T*>(base) + offset);
    Vec v;
#pragma unroll
    for (int i = 0; i < kWords / 4; ++i) reinterpret_cast<uint4*>(v.words)[i] = __ldg(from + i);
    return v;
  }

  __device__ void Store(void* base, int64_t offset) const {
    uint4* to = reinterpret_cast<uint4*>(static_cast<T*>(base) + offset);
#pragma unroll
    for (int i = 0; i < kWords / 4; ++i) to[i] = reinterpret_cast<const uint4*>(words)[i];
  }

  __device__ static Vec Pack(const Floats& values) {
    Vec v;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (std::is_same_v<T, float>) {
        v.words[i] = __float_as_uint(values[i]);
      } else if constexpr (std::is_same_v<T, __half>) {
        asm("cvt.rn.f16x2.f32 %0, %1, %2;"
            : "=r"(v.words[i])
            : "f"(values[2 * i + 1]), "f"(values[2 * i]));
      } else {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;"
            : "=r"(v.words[i])
            : "f"(values[2 * i + 1]), "f"(values[2 * i]));
      }
    }
    return v;
  }

  __device__ void Unpack(Floats& values) const {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (std::is_same_v<T, float>) {
        values[i] = __uint_as_float(words[i]);
      } else if constexpr (std::is_same_v<T, __half>) {
        values[2 * i] = __half2float(__ushort_as_half(words[i] & 0xffff));
        values[2 * i + 1] = __half2float(__ushort_as_half(words[i] >> 16));
      } else {
        values[2 * i] = __uint_as_float(words[i] << 16);
        values[2 * i + 1] = __uint_as_float(words[i] & 0xffff0000u);
      }
    }
  }
};

// Eight entries of an optional per-column vector.
__device__ inline void LoadOr(const float* vector, int64_t col, float absent, Floats& values) {
  if (vector) return Vec<float>::Load(vector, col).Unpack(values);
#pragma unroll
  for (int i = 0; i < kLanes; ++i) values[i] = absent;
}

// Where a row's own vector starts, if each run of `example_rows` rows has one.
__device__ inline int64_t ExampleOffset(int64_t row, uint32_t example_rows, int64_t cols) {
  return example_rows ? static_cast<uint32_t>(row) / example_rows * cols : 0;
}

// Rounds as storing the tensor would have, so that fusion leaves its amax unchanged.
// Only float32 inputs can be rounded to another type than their own.
template <class T>
__device__ void Round(DType round_to, Floats& values) {
  if constexpr (!std::is_same_v<T, float>) {
    Vec<T>::Pack(values).Unpack(values);
  } else if (round_to == DType::kBF16) {
    Round<__nv_bfloat16>(round_to, values);
  } else if (round_to == DType::kF16) {
    Round<__half>(round_to, values);
  }
}

// The least magnitude that Round makes infinite.
template <class T>
__device__ float RoundsToInfinity(DType round_to) {
  constexpr bool kWide = std::is_same_v<T, float>;
  if (kWide ? round_to == DType::kF16 : std::is_same_v<T, __half>) return 65520.f;
  return kWide && round_to == DType::kF32 ? INFINITY : 0x1.ffp127f;
}

// Explicit roundings: the kernel that measures a norm and the one that casts it must agree.
__device__ inline float Normalize(float x, float mean, float rstd, float gamma, float beta) {
  return __fmaf_rn(__fmul_rn(__fsub_rn(x, mean), rstd), gamma, beta);
}

// Unlike fmaxf, this keeps a NaN.
__device__ inline void UpdateAmax(float& amax, const Floats& values) {
#pragma unroll
  for (int i = 0; i < kLanes; ++i) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(amax) : "f"(fabsf(values[i])));
  }
}

struct Ignore {
  __device__ void operator()(float) const {}
};

// The same over the magnitudes below `limit`, which by default are the finite ones. A scale comes
// from this, so that a NaN or an infinity spoils no other element. `beyond` is told of any other.
template <class Beyond = Ignore>
__device__ void UpdateFiniteAmax(float& amax, const Floats& values, float limit = INFINITY,
                                 Beyond beyond = {}) {
  float peak = amax;
  UpdateAmax(peak, values);
  if (__builtin_expect(!(peak < limit), 0)) {
    beyond(peak);
    peak = amax;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      if (fabsf(values[i]) < limit) peak = fmaxf(peak, fabsf(values[i]));
    }
  }
  amax = peak;
}

// Magnitudes order like their bits, with NaN on top. Every thread gets the result.
// `scratch` holds a word per warp, and must not be reused before the next barrier.
__device__ inline uint32_t BlockMax(uint32_t bits, uint32_t* scratch) {
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
  const int lane = thread % 32, warps = blockDim.x * blockDim.y / 32;
  bits = __reduce_max_sync(kFullWarp, bits);
  if (lane == 0) scratch[thread / 32] = bits;
  __syncthreads();
  return __reduce_max_sync(kFullWarp, lane < warps ? scratch[lane] : 0u);
}

// The blocks of a grid of at most kAmaxSlots fill all the slots between them.
__device__ inline void WritePartialAmax(float amax, float* slots, uint32_t* scratch) {
  const uint32_t bits = BlockMax(__float_as_uint(amax), scratch);
  if (threadIdx.y != 0) return;
  for (int i = blockIdx.x + threadIdx.x * gridDim.x; i < kAmaxSlots; i += blockDim.x * gridDim.x) {
    slots[i] = __uint_as_float(bits);
  }
}

// The size of a grid whose blocks all run at once, at most `limit`.
// A failed query surfaces as the launch's error.
template <class Kernel>
int ResidentBlocks(Kernel kernel, int threads, int64_t limit) {
  int device = 0, multiprocessors = 1, per_multiprocessor = 1;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device);
  cudaOccupancyMaxActiveBlocksPerMultiprocessor(&per_multiprocessor, kernel, threads, 0);
  return static_cast<int>(std::min<int64_t>(limit, multiprocessors * per_multiprocessor));
}

// Calls `launch` with a value of the element type.
template <class Launch>
cudaError_t WithType(DType dtype, Launch launch) {
  switch (dtype) {
    case DType::kBF16:
      return launch(__nv_bfloat16{});
    case DType::kF16:
      return launch(__half{});
    case DType::kF32:
      return launch(float{});
  }
  return cudaErrorInvalidValue;
}

}  // namespace te
