// What an epilogue does with a patch: where it lies, and how it is measured, encoded and stored.
// Stores use __stcs, so that the results leave the L2 cache before the factors do.
#pragma once

#include "../../kernels/scales.cuh"
#include "kernel.cuh"

namespace te::gemm {

using Rows = BF16s[kPatchRows];

// The address `count` pitches on. In one instruction, where the compiler would take four.
template <class T>
__device__ __forceinline__ T* Stepped(T* from, uint32_t count, uint32_t pitch_bytes) {
  T* to;
  asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(to) : "r"(count), "r"(pitch_bytes), "l"(from));
  __builtin_assume(__isGlobal(to));
  return to;
}

// The next patch has the other half of the line, which this brings to the L2 cache.
__device__ __forceinline__ BF16s LoadWithLine(const void* from) {
  BF16s x;
  asm volatile("ld.global.nc.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.words[0]), "=r"(x.words[1]), "=r"(x.words[2]), "=r"(x.words[3])
               : "l"(from));
  return x;
}

// Where a patch starts, in a matrix of that many `rows` and `columns`.
struct Place {
  uint32_t row, column, rows, columns;

  // How many of its rows lie inside the matrix. It may be negative, or more than it has.
  __device__ int Live() const { return rows - row; }
  template <class T>
  __device__ T* In(T* matrix) const {
    return Stepped(matrix + column, row, columns * sizeof(T));
  }
  __device__ uint8_t* InTransposed(uint8_t* matrix) const {
    return Stepped(matrix + row, column, rows);
  }
};

// The conversion to FP8 would saturate them. x * 0 + x changes nothing else.
__device__ __forceinline__ void InfinitiesToNan(Rows& patch) {
#pragma unroll
  for (BF16s& row : patch) {
#pragma unroll
    for (uint32_t& pair : row.words) {
      asm volatile("fma.rn.bf16x2 %0, %0, %1, %0;" : "+r"(pair) : "r"(0));
    }
  }
}

// The largest magnitudes so far, as a pair of bfloat16 numbers.
class Peaks {
 public:
  template <bool kKeepsNan>
  __device__ __forceinline__ void Raise(const BF16s& row) {
#pragma unroll
    for (int i = 0; i < BF16s::kWords; ++i) {
      const uint32_t pair = row.words[i];
      if constexpr (kKeepsNan) {
        asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(pair_) : "r"(pair));
      } else {
        asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(pair_) : "r"(pair));
      }
    }
  }

  // Of the larger, as a float32.
  __device__ uint32_t Bits() const { return max(pair_ & 0x7fff0000u, pair_ << 16 & 0x7fff0000u); }

 private:
  uint32_t pair_ = 0;
};

template <__nv_fp8_interpretation_t kFormat>
__device__ __forceinline__ uint2 EncodeRow(const BF16s& row, float scale) {
  Floats values;
  row.Unpack(values);
#pragma unroll
  for (float& each : values) each = __fmul_rn(each, scale);
  return ToBytes<kFormat>(values);
}

// A patch's rows, each one Word wide, into a matrix of T.
template <class T, class Word>
__device__ __forceinline__ void StoreRows(T* matrix, const Word* rows, const Place& at) {
  auto* to = reinterpret_cast<Word*>(at.In(matrix));
#pragma unroll
  for (int r = 0; r < kPatchRows; ++r) {
    if (r < at.Live()) __stcs(Stepped(to, r, at.columns * sizeof(T)), rows[r]);
  }
}

}  // namespace te::gemm
