// The two matmuls that attention is made of, for one warp group and its 64 rows.
//
// An operand in shared memory is a row of panels. A panel has 64 elements of each token, in the
// 128-byte swizzle that the copy engine writes. Of a result, a thread holds 2 rows, 8 apart, and 2
// adjacent columns out of every 8.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cute/arch/mma_sm90.hpp>
#include <cute/layout.hpp>
#include <utility>

namespace te::attention {

constexpr int kGroupRows = 64;
constexpr int kPanelWidth = 64;
constexpr int kPanelRowBytes = 128;
constexpr float kLog2E = 1.4426950408889634f;

// Where element i of a thread's result is: which of its rows, and which of its columns.
__device__ constexpr int RowOf(int i) { return i / 2 % 2; }
__device__ constexpr int SlotOf(int i) { return i / 4 * 2 + i % 2; }

// Their places in the warp group's tile.
__device__ inline int ThreadRow(int row) {
  return threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + row * 8;
}
__device__ inline int ThreadColumn(int slot) {
  return slot / 2 * 8 + threadIdx.x % 4 * 2 + slot % 2;
}

__device__ inline float Exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float Tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

template <class T>
__device__ uint32_t Packed(float low, float high) {
  if constexpr (std::is_same_v<T, cute::half_t>) {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

// A result, rounded to T, has the layout in which the tensor cores read a left operand.
template <class T, int kCount>
__device__ void Pack(const float (&from)[kCount], uint32_t (&to)[kCount / 2]) {
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) to[i] = Packed<T>(from[2 * i], from[2 * i + 1]);
}

// Keeps the compiler from moving a use of these registers across the start or the end of a matmul.
template <class Register, int kCount>
__device__ void Pin(Register (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) cute::warpgroup_fence_operand(registers[i]);
}

// A matrix descriptor: the address, the distance between panels, 1024 bytes between runs of 8
// tokens, and the swizzle. Addresses and distances count in units of 16 bytes.
__device__ inline uint64_t Describe(const void* operand, int panel_bytes) {
  const uint32_t address = cute::cast_smem_ptr_to_uint(operand);
  return (address & 0x3FFFF) >> 4 | uint64_t(panel_bytes >> 4) << 16 | 64ull << 32 | 1ull << 62;
}

template <class Op, size_t... kEach, class... Operands>
__device__ void Issue(float* result, std::index_sequence<kEach...>, bool add, Operands... given) {
  using cute::SM90::GMMA::ScaleOut;
  Op::fma(given..., result[kEach]..., add ? ScaleOut::One : ScaleOut::Zero);
}

// Starts result = rows . columns^T, over kWidth.
template <class T, int kWidth, int kCount>
__device__ void StartDots(float (&result)[kCount], const void* rows, const void* columns) {
  constexpr int kColumns = 2 * kCount;
  using Shape = cute::Shape<cute::_64, cute::Int<kColumns>, cute::_16>;
  using Op = decltype(cute::SM90::GMMA::ss_op_selector<T, T, float, Shape>());
  const uint64_t left = Describe(rows, 16), right = Describe(columns, 16);
  Pin(result);
  cute::warpgroup_arrive();
#pragma unroll
  for (int k = 0; k < kWidth; k += 16) {
    const int panel = k / kPanelWidth * kPanelRowBytes, inside = k % kPanelWidth * 2;
    Issue<Op>(result, std::make_index_sequence<kCount>(), k > 0,
              left + (panel * kGroupRows + inside) / 16, right + (panel * kColumns + inside) / 16);
  }
  cute::warpgroup_commit_batch();
}

// Starts sum += weights . columns, over the columns' tokens.
template <class T, int kCount, int kPairs>
__device__ void StartWeightedSum(float (&sum)[kCount], uint32_t (&weights)[kPairs],
                                 const void* columns) {
  using cute::SM90::GMMA::Major;
  constexpr int kColumns = 4 * kPairs;
  using Shape = cute::Shape<cute::_64, cute::Int<2 * kCount>, cute::_16>;
  using Op = decltype(cute::SM90::GMMA::rs_op_selector<T, T, float, Shape, Major::K, Major::MN>());
  const uint64_t right = Describe(columns, kColumns * kPanelRowBytes);
  Pin(sum);
  Pin(weights);
  cute::warpgroup_arrive();
#pragma unroll
  for (int k = 0; k < kColumns; k += 16) {
    const uint32_t* left = weights + k / 4;
    Issue<Op>(sum, std::make_index_sequence<kCount>(), true, left[0], left[1], left[2], left[3],
              right + k * kPanelRowBytes / 16);
  }
  cute::warpgroup_commit_batch();
}

// Waits for all matmuls but the latest kPending, and lets their registers be used again.
template <int kPending, class... Registers>
__device__ void Finish(Registers&... registers) {
  cute::warpgroup_wait<kPending>();
  (Pin(registers), ...);
}

}  // namespace te::attention
