// Casts a row that a group of threads holds in registers. These kernels are short of instructions
// more than of bandwidth, so they work on pairs, and look for infinities once for all they hold.
#pragma once

#include "row_group.cuh"
#include "scales.cuh"

namespace te {

template <bool kKeepsNan, class T, int kVectors>
__device__ __forceinline__ float AmaxOf(const Vec<T> (&held)[kVectors], int count) {
  if constexpr (sizeof(T) == 2) {
    using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
    const auto larger = [](auto a, auto b) { return kKeepsNan ? __hmax_nan(a, b) : __hmax(a, b); };
    Pair peaks = {0.f, 0.f};
#pragma unroll
    for (int i = 0; i < count * Vec<T>::kWords; ++i) {
      Pair pair;
      memcpy(&pair, &held[i / Vec<T>::kWords].words[i % Vec<T>::kWords], sizeof(pair));
      peaks = kKeepsNan ? __hmax2_nan(peaks, __habs2(pair)) : __hmax2(peaks, __habs2(pair));
    }
    return larger(peaks.x, peaks.y);
  } else {
    float amax = 0.f;
    Floats values;
#pragma unroll
    for (int v = 0; v < count; ++v) {
      held[v].Unpack(values);
      kKeepsNan ? UpdateAmax(amax, values) : UpdateFiniteAmax(amax, values);
    }
    return amax;
  }
}

// The amax of the finite values. It makes the others NaN, which the conversion would saturate.
template <class T, int kVectors>
__device__ __forceinline__ float FiniteAmax(Vec<T> (&held)[kVectors]) {
  const float amax = AmaxOf<true>(held, kVectors);
  if (__builtin_expect(amax < INFINITY, 1)) return amax;
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    Floats values;
    held[v].Unpack(values);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) values[i] = __fmaf_rn(values[i], 0.f, values[i]);
    held[v] = Vec<T>::Pack(values);
  }
  return AmaxOf<false>(held, kVectors);
}

// After FiniteAmax. `cols` of them exist, from `to` on.
template <class T, int kVectors>
__device__ __forceinline__ void StoreCast(const Vec<T> (&held)[kVectors], float scale, uint8_t* to,
                                          int cols) {
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    if (RowGroup::Column(v) >= cols) continue;
    Floats values;
    held[v].Unpack(values);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) values[i] = __fmul_rn(values[i], scale);
    *reinterpret_cast<uint2*>(to + RowGroup::Column(v)) = ToBytes<__NV_E4M3>(values);
  }
}

}  // namespace te
