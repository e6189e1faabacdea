// How a head's products become logits. It mirrors Squash in te_plugin/quant/sources.py.
#pragma once

#include <cfloat>

#include "common.cuh"

namespace te {

__device__ inline float FastExp(float x) {
  constexpr float kLog2E = 1.4426950408889634f;
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(kLog2E * x));
  return y;
}

// The hardware's own tanh has only 11 good bits, and a cap of 30 would multiply its error.
__device__ inline float FastTanh(float x) {
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(1.f + FastExp(2.f * x)));
  return fmaf(-2.f, reciprocal, 1.f);
}

// The rounding is explicit, so that a logit minus its row's largest is never above zero.
__device__ inline float Logit(const Squash& squash, float product) {
  const float scaled = __fmul_rn(product, squash.scale);
  return squash.cap ? __fmul_rn(FastTanh(scaled), squash.cap) : scaled;
}

}  // namespace te
