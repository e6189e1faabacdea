// The arithmetic of block scaling. It mirrors te_plugin/quant/blocks.py, bit for bit.
#pragma once

#include "tile.cuh"

namespace te {

constexpr float kLargestE2M1 = 6.f;

struct BlockScale {
  float multiplier;
  uint32_t stored;  // The bits of a float, or a byte.
};

__device__ inline BlockScale FloatScale(float amax, const BlockRule& rule) {
  const float scale = CurrentScale(amax, Largest(rule.e5m2), rule.power_of_two);
  return {scale, __float_as_uint(__frcp_rn(scale))};
}

__device__ inline BlockScale ExponentScale(float amax, const BlockRule& rule) {
  const uint32_t ratio = __float_as_uint(__fmul_rn(amax, rule.e5m2 ? 1.f / 57344 : 1.f / 448));
  if (ratio > 0x7f800000u) return {__uint_as_float(ratio), 255};
  // 0x400000 is 2^-127, which byte 0 stands for.
  const uint32_t byte = ratio <= 0x400000u ? 0 : min((ratio + 0x7fffffu) >> 23, 254u);
  return {__uint_as_float(byte == 254 ? 0x400000u : (254 - byte) << 23), byte};
}

__device__ inline float TensorScale(float amax) {
  return CurrentScale(amax, 448.f * kLargestE2M1, false);
}

__device__ inline BlockScale TwoLevelScale(float amax, float tensor_scale) {
  const float wanted = __fmul_rn(amax, __fmul_rn(tensor_scale, 1.f / kLargestE2M1));
  const uint8_t byte = __nv_cvt_float_to_fp8(wanted, __NV_SATFINITE, __NV_E4M3);
  const float decoded = __half2float(__nv_cvt_fp8_to_halfraw(byte, __NV_E4M3));
  return {fminf(__frcp_rn(__fmul_rn(decoded, __frcp_rn(tensor_scale))), FLT_MAX), byte};
}

__device__ inline uint32_t Mix(uint32_t h) {
  h = (h ^ h >> 16) * 0x85ebca6bu;
  h = (h ^ h >> 13) * 0xc2b2ae35u;
  return h ^ h >> 16;
}

// Uniform in [0, 1), from the key, an element's place and its value.
__device__ inline float Noise(uint32_t key, uint32_t row, uint32_t col, float value) {
  const uint32_t place = key + row * 0x9e3779b1u + col * 0x7feb352du;
  return __uint_as_float(Mix(place ^ __float_as_uint(value)) >> 9 | 0x3f800000u) - 1.f;
}

// Rounds to E2M1: to nearest even, or down after adding `noise` steps.
template <bool kStochastic>
__device__ float RoundE2M1(float x, float noise) {
  const float magnitude = fminf(fabsf(x), kLargestE2M1);
  const float binade = __uint_as_float(__float_as_uint(fmaxf(magnitude, 1.f)) & 0x7f800000u);
  // The last place of this number is one step of the format.
  const float shift = binade * 0x1p22f;
  const float sum = kStochastic ? __fadd_rd(__fmaf_rn(noise, 0.5f * binade, magnitude), shift)
                                : __fadd_rn(magnitude, shift);
  return copysignf(fminf(__fsub_rn(sum, shift), kLargestE2M1), x);
}

// The Hadamard transform of 16 rows: this thread's eight, and those of the thread 16 lanes away.
__device__ inline void RotateRows(Floats (&rows)[8]) {
  constexpr uint32_t kNegated = 0b1101011111101000;
  const bool upper = threadIdx.x & 16;
#pragma unroll
  for (int i = 0; i < kLanes; ++i) {
#pragma unroll
    for (int r = 0; r < 8; ++r) {
      rows[r][i] = __fmul_rn(rows[r][i], kNegated >> (r + 8 * upper) & 1 ? -0.25f : 0.25f);
    }
#pragma unroll
    for (int span = 1; span < 8; span *= 2) {
#pragma unroll
      for (int r = 0; r < 8; ++r) {
        if (r & span) continue;
        const float a = rows[r][i], b = rows[r + span][i];
        rows[r][i] = __fadd_rn(a, b);
        rows[r + span][i] = __fsub_rn(a, b);
      }
    }
#pragma unroll
    for (int r = 0; r < 8; ++r) {
      const float other = __shfl_xor_sync(kFullWarp, rows[r][i], 16);
      rows[r][i] = __fmaf_rn(rows[r][i], upper ? -1.f : 1.f, other);
    }
  }
}

}  // namespace te
