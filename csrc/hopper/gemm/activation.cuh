// The epilogue that computes an activation or its gradients, and measures or casts them.
// Its arithmetic is that of the cast kernel, so the same products give the same bytes.
#pragma once

#include "../../kernels/prologues.cuh"
#include "../../kernels/tile.cuh"
#include "kernel.cuh"

namespace te::gemm {

using Rows = BF16s[kPatchRows];

// Measures one value of a thread's patches, and casts it.
class ValueWriter {
 public:
  __device__ static float StoredScale(const GemmValue& value) {
    return value.target.stored_scale ? __ldg(value.target.stored_scale) : 0.f;
  }

  __device__ void ChooseScale(const GemmValue& value) {
    if ((scale_ = StoredScale(value)) != 0.f) return;
    uint32_t bits = 0;
    for (int slot = threadIdx.x % 32; slot < kAmaxSlots; slot += 32) {
      bits = max(bits, __float_as_uint(value.target.partial_amax[slot]));
    }
    const float amax = __uint_as_float(__reduce_max_sync(kFullWarp, bits));
    scale_ = CurrentScale(amax, Largest(value.e5m2), value.power_of_two);
  }

  __device__ __forceinline__ void Measure(const Rows& patch) {
#pragma unroll
    for (const BF16s& row : patch) {
#pragma unroll
      for (const uint32_t pair : row.words) {
        asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(peaks_) : "r"(pair));
      }
    }
  }

  // The patch starts at `row` and `column` of a matrix of that many `rows` and `columns`.
  __device__ __forceinline__ void Cast(const GemmValue& value, const Rows& patch, int64_t row,
                                       int64_t column, int64_t rows, int64_t columns) const {
    const CastTarget& target = value.target;
    uint2 bytes[kPatchRows];
    value.e5m2 ? EncodeAll<true>(patch, bytes) : EncodeAll<false>(patch, bytes);
    if (target.rowwise) {
      uint8_t* to = target.rowwise + row * columns + column;
#pragma unroll
      for (int r = 0; r < kPatchRows; ++r) *reinterpret_cast<uint2*>(to + r * columns) = bytes[r];
    }
    if (target.columnwise) {
      uint32_t turned[kLanes];
      Transpose4x4(bytes[0].x, bytes[1].x, bytes[2].x, bytes[3].x, turned);
      Transpose4x4(bytes[0].y, bytes[1].y, bytes[2].y, bytes[3].y, turned + 4);
      uint8_t* to = target.columnwise + column * rows + row;
#pragma unroll
      for (int i = 0; i < kLanes; ++i) *reinterpret_cast<uint32_t*>(to + i * rows) = turned[i];
    }
    if (target.partial_sums) {
      target.partial_sums[row / kGemmMultiple * columns + column + threadIdx.x % 32 / 4] =
          ColumnSum(patch);
    }
  }

  // Of the whole warp.
  __device__ uint32_t AmaxBits() const {
    return __reduce_max_sync(kFullWarp, max(peaks_ & 0x7fff0000u, peaks_ << 16 & 0x7fff0000u));
  }
  __device__ float scale() const { return scale_; }

 private:
  template <bool kE5M2>
  __device__ __forceinline__ void EncodeAll(const Rows& patch, uint2 (&bytes)[kPatchRows]) const {
#pragma unroll
    for (int r = 0; r < kPatchRows; ++r) {
      Floats values;
      patch[r].Unpack(values);
      bytes[r] = Encode(kE5M2, values, [&](int) { return scale_; });
    }
  }

  // The 8 threads that hold the same columns halve them three times, and each ends with one.
  __device__ __forceinline__ static float ColumnSum(const Rows& patch) {
    Floats sums = {}, values;
#pragma unroll
    for (const BF16s& row : patch) {
      row.Unpack(values);
#pragma unroll
      for (int i = 0; i < kLanes; ++i) sums[i] += values[i];
    }
#pragma unroll
    for (int half = kLanes / 2; half > 0; half /= 2) {
      const bool upper = threadIdx.x & 4 * half;
#pragma unroll
      for (int i = 0; i < half; ++i) {
        const float kept = upper ? sums[i + half] : sums[i],
                    sent = upper ? sums[i] : sums[i + half];
        sums[i] = kept + __shfl_xor_sync(kFullWarp, sent, 4 * half);
      }
    }
    return sums[0];
  }

  float scale_ = 1.f;
  uint32_t peaks_ = 0;
};

template <int kWidth, bool kGated, bool kGradient>
class Activating {
 public:
  using Args = ActivatedGemmArgs;
  static constexpr int kColumns = kWidth;
  static constexpr bool kPaired = kGated && !kGradient, kMaySum = false;

  // A launch that only measures has nothing to do where every scale is known.
  __device__ static bool Start(const Args& args) {
    if (args.casts) return true;
    bool needed = args.out[0];
    for (int v = 0; v < kValues; ++v) {
      const CastTarget& target = args.values[v].target;
      if (target.amax && blockIdx.x == 0 && threadIdx.x == 0) *target.amax = 0.f;
      needed |= target.partial_amax && ValueWriter::StoredScale(args.values[v]) == 0.f;
    }
    if (!needed && !args.measured && threadIdx.x < 2 * kGroupThreads) {
      for (int v = 0; v < kValues; ++v) FillSlots(args.values[v].target, 0, threadIdx.x);
    }
    return needed && !args.measured;
  }

  __device__ explicit Activating(const Args& args) : args_(args) {
#pragma unroll
    for (int v = 0; v < kValues; ++v) {
      if (args.casts && IsWanted(v)) writers_[v].ChooseScale(args.values[v]);
    }
  }

  // The inputs travel to the L2 cache while the tile is multiplied.
  __device__ void Prepare(const Tile& tile) const {
#ifdef TE_TUNING
    if (!args_.products.bias[2]) return;
#endif
    const int row = tile.row + threadIdx.x % kGroupThreads;
    if (!kGradient || row >= rows()) return;
#pragma unroll
    for (int i = 0; i < kInputs; ++i) {
      const auto* from = static_cast<const __nv_bfloat16*>(args_.inputs[i]) + row * columns();
#pragma unroll
      for (int offset = 0; offset < kColumns; offset += kPanelWidth) {
        if (tile.column + offset >= columns()) break;
        asm volatile("prefetch.global.L2 [%0];" ::"l"(from + tile.column + offset));
      }
    }
  }

  __device__ __forceinline__ void operator()(const Sums<kColumns>& sums, float scale,
                                             const Tile& tile) {
    Rows products[kProducts][kPatches], next[kInputs];
#pragma unroll
    for (int p = 0; p < kProducts; ++p) {
      const Products& given = args_.products;
      if (p) scale = __ldg(given.lhs[0].scale_inv) * __ldg(given.rhs[p].scale_inv);
#pragma unroll
      for (int patch = 0; patch < kPatches; ++patch) {
        const int column = tile.PatchColumn(patch);
        const bool biased = !kGradient && given.bias[p] && column < columns();
        const BF16s bias = biased ? BF16s::Load(given.bias[p], column) : BF16s{};
#pragma unroll
        for (int row = 0; row < kPatchRows; ++row) {
          Floats values;
          Finished(sums, p * kPatches + patch, row, scale, bias, values);
          products[p][patch][row] = BF16s::Pack(values);
        }
        if (kGradient && patch == 1) LoadInputs(next, tile, 0);
      }
    }
    // Unrolled, this would not fit the instruction cache. So the patches move up in turn.
#pragma unroll 1
    for (int patch = 0; patch < kPatches && tile.PatchColumn(patch) < columns(); ++patch) {
      Rows inputs[kInputs], own[kProducts];
#pragma unroll
      for (int row = 0; row < kPatchRows; ++row) {
#pragma unroll
        for (int p = 0; p < kProducts; ++p) {
          own[p][row] = products[p][0][row];
#pragma unroll
          for (int i = 1; i < kPatches; ++i) products[p][i - 1][row] = products[p][i][row];
        }
#pragma unroll
        for (int i = 0; i < kInputs; ++i)
          inputs[i][row] = (kGradient ? next[i] : own[i % kProducts])[row];
      }
      if (kGradient && patch + 1 < kPatches) LoadInputs(next, tile, patch + 1);
      OnPatch(inputs, own, tile.PatchRow(), tile.PatchColumn(patch));
    }
  }

  __device__ void Finish(Scratch& scratch) const {
    const int thread = threadIdx.x - kGroupThreads;
#pragma unroll
    for (int v = 0; v < kValues; ++v) scratch[v][thread / 32] = writers_[v].AmaxBits();
    cutlass::arch::NamedBarrier::sync(2 * kGroupThreads, 0);
#pragma unroll
    for (int v = 0; v < kValues; ++v) {
      const CastTarget& target = args_.values[v].target;
      const uint32_t bits = __reduce_max_sync(kFullWarp, scratch[v][thread % 8]);
      if (!args_.casts) FillSlots(target, bits, thread);
      if (!args_.casts || !IsWanted(v) || thread != 0) continue;
      if (target.amax) atomicMax(reinterpret_cast<uint32_t*>(target.amax), bits);
      if (blockIdx.x == 0) *target.scale_inv = __frcp_rn(writers_[v].scale());
    }
  }

 private:
  static constexpr int kInputs = 1 + kGated, kProducts = 1 + kPaired;
  static constexpr int kValues = 1 + kGradient * kInputs;
  static constexpr int kPatches = kColumns / kProducts / kPatchStride;

  __device__ int64_t rows() const { return args_.products.lhs[0].vectors; }
  __device__ int64_t columns() const { return args_.products.rhs[0].vectors; }
  __device__ bool IsWanted(int v) const { return args_.values[v].target.partial_amax; }

  // The blocks fill all the slots between them.
  __device__ static void FillSlots(const CastTarget& target, uint32_t bits, int thread) {
    if (!target.partial_amax) return;
    for (int i = blockIdx.x + thread * gridDim.x; i < kAmaxSlots;
         i += 2 * kGroupThreads * gridDim.x) {
      target.partial_amax[i] = __uint_as_float(bits);
    }
  }

  __device__ __forceinline__ void LoadInputs(Rows (&inputs)[kInputs], const Tile& tile,
                                             int patch) const {
    const int64_t column = min(int64_t{tile.PatchColumn(patch)}, columns() - kLanes);
#pragma unroll
    for (int i = 0; i < kInputs; ++i) {
#pragma unroll
      for (int row = 0; row < kPatchRows; ++row) {
        inputs[i][row] = BF16s::Load(args_.inputs[i], (tile.PatchRow() + row) * columns() + column);
      }
    }
  }

  template <Activation kKind>
  __device__ __forceinline__ static void Evaluate(const Rows (&inputs)[kInputs],
                                                  const Rows& cotangents, Rows (&out)[kValues]) {
#pragma unroll
    for (int row = 0; row < kPatchRows; ++row) {
      Floats x, linear, cotangent, values[3];
      inputs[0][row].Unpack(x);
      inputs[kInputs - 1][row].Unpack(linear);
      cotangents[row].Unpack(cotangent);
#pragma unroll
      for (int i = 0; i < kLanes; ++i) {
        const auto [value, slope] = Activate<kKind>(x[i]);
        values[0][i] = kGated ? value * linear[i] : value;
        values[1][i] = (kGated ? slope * linear[i] : slope) * cotangent[i];
        values[2][i] = value * cotangent[i];
      }
#pragma unroll
      for (int v = 0; v < kValues; ++v) out[v][row] = BF16s::Pack(values[v]);
    }
  }

  __device__ __forceinline__ void OnPatch(const Rows (&inputs)[kInputs],
                                          const Rows (&products)[kProducts], int64_t row,
                                          int column) {
    if (args_.out[0]) {
#pragma unroll
      for (int p = 0; p < kProducts; ++p) {
#pragma unroll
        for (int r = 0; r < kPatchRows; ++r) {
          products[p][r].Store(args_.out[p], (row + r) * columns() + column);
        }
      }
    }
    Rows values[kValues];
    switch (args_.activation) {
#define TE_CASE(kind)                                        \
  case Activation::kind:                                     \
    Evaluate<Activation::kind>(inputs, products[0], values); \
    break
      TE_CASE(kGelu);
      TE_CASE(kGeluErf);
      TE_CASE(kQuickGelu);
      TE_CASE(kSilu);
      TE_CASE(kRelu);
      TE_CASE(kSquaredRelu);
      default:
        TE_CASE(kMaximum);
#undef TE_CASE
    }
#pragma unroll
    for (int v = 0; v < kValues; ++v) {
      if (!IsWanted(v)) continue;
      writers_[v].Measure(values[v]);
      if (args_.casts) writers_[v].Cast(args_.values[v], values[v], row, column, rows(), columns());
    }
  }

  const Args& args_;
  ValueWriter writers_[kValues];
};

// A cast is two launches. The first zeroes the amaxes, and runs the GEMM only to find a scale that
// is not stored yet, as in the first step of training.
template <class A, class Epilogue>
cudaError_t LaunchActivating(const ActivatedGemmArgs& args, cudaStream_t stream) {
  if (args.casts) {
    ActivatedGemmArgs measuring = args;
    measuring.casts = false;
    measuring.out[0] = nullptr;
    if (const cudaError_t error = Launch<A, E4M3, Epilogue>(measuring, stream)) return error;
  }
  return Launch<A, E4M3, Epilogue>(args, stream);
}

}  // namespace te::gemm
