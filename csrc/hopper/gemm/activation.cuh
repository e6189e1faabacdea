// The epilogue that computes an activation or its gradients, and measures or casts them.
// Its arithmetic is that of the cast kernel, so the same products give the same bytes.
// It stores with __stcs, so that the results leave the L2 cache before the factors do.
#pragma once

#include "../../kernels/prologues.cuh"
#include "../../kernels/tile.cuh"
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

  template <class T>
  __device__ T* In(T* matrix) const {
    return Stepped(matrix + column, row, columns * sizeof(T));
  }
  __device__ uint8_t* InTransposed(uint8_t* matrix) const {
    return Stepped(matrix + row, column, rows);
  }
};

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

  // For a scale, which no NaN or infinity may spoil. It changes the patch.
  __device__ __forceinline__ void MeasureFinite(Rows& patch) {
    InfinitiesToNan(patch);
#pragma unroll
    for (const BF16s& row : patch) {
#pragma unroll
      for (const uint32_t pair : row.words) {
        asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(peaks_) : "r"(pair));
      }
    }
  }

  // After Measure.
  __device__ __forceinline__ void Cast(const GemmValue& value, Rows& patch, const Place& at) const {
    const CastTarget& target = value.target;
    if (target.partial_sums) {
      const Place of_warp = {at.row / kGemmMultiple, at.column, 0, at.columns};
      of_warp.In(target.partial_sums)[threadIdx.x % 32 / 4] = ColumnSum(patch);
    }
    if (PeakBits() >= kInfinityBits) InfinitiesToNan(patch);
    uint2 bytes[kPatchRows];
    value.e5m2 ? EncodeAll<__NV_E5M2>(patch, bytes) : EncodeAll<__NV_E4M3>(patch, bytes);
    if (target.rowwise) {
      auto* to = reinterpret_cast<uint2*>(at.In(target.rowwise));
#pragma unroll
      for (int r = 0; r < kPatchRows; ++r) __stcs(Stepped(to, r, at.columns), bytes[r]);
    }
    if (target.columnwise) {
      uint32_t turned[kLanes];
      Transpose4x4(bytes[0].x, bytes[1].x, bytes[2].x, bytes[3].x, turned);
      Transpose4x4(bytes[0].y, bytes[1].y, bytes[2].y, bytes[3].y, turned + 4);
      auto* to = reinterpret_cast<uint32_t*>(at.InTransposed(target.columnwise));
#pragma unroll
      for (int i = 0; i < kLanes; ++i) __stcs(Stepped(to, i, at.rows), turned[i]);
    }
  }

  // Of the whole warp.
  __device__ uint32_t AmaxBits() const { return __reduce_max_sync(kFullWarp, PeakBits()); }
  __device__ float scale() const { return scale_; }

 private:
  static constexpr uint32_t kInfinityBits = 0x7f800000u;

  __device__ uint32_t PeakBits() const {
    return max(peaks_ & 0x7fff0000u, peaks_ << 16 & 0x7fff0000u);
  }

  // The conversion would saturate them. x * 0 + x changes nothing else.
  __device__ __forceinline__ static void InfinitiesToNan(Rows& patch) {
#pragma unroll
    for (BF16s& row : patch) {
#pragma unroll
      for (uint32_t& pair : row.words) {
        asm volatile("fma.rn.bf16x2 %0, %0, %1, %0;" : "+r"(pair) : "r"(0));
      }
    }
  }

  template <__nv_fp8_interpretation_t kFormat>
  __device__ __forceinline__ void EncodeAll(const Rows& patch, uint2 (&bytes)[kPatchRows]) const {
#pragma unroll
    for (int r = 0; r < kPatchRows; ++r) {
      Floats values;
      patch[r].Unpack(values);
#pragma unroll
      for (float& each : values) each = __fmul_rn(each, scale_);
      bytes[r] = ToBytes<kFormat>(values);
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

template <bool kGated, bool kGradient>
class Activating {
 public:
  using Args = ActivatedGemmArgs;
  // A wider tile loads less, and a narrower one leaves registers for the inputs.
  static constexpr int kColumns = kGradient ? 128 : 192;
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

  // The first patch's inputs arrive while the tile is multiplied.
  __device__ __forceinline__ void Prepare(const Tile& tile) {
    if (kGradient && tile.PatchRow() < rows()) LoadInputs(tile, 0);
  }

  __device__ __forceinline__ void operator()(const Sums<kColumns>& sums, float scale,
                                             const Tile& tile) {
    Rows products[kPatches][kProducts];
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
          products[patch][p][row] = BF16s::Pack(values);
        }
      }
    }
    // Unrolled, this would not fit the instruction cache. So the patches move up in turn.
#pragma unroll 1
    for (int patch = 0; patch < kPatches && tile.PatchColumn(patch) < columns(); ++patch) {
      const Place at = PlaceOf(tile, patch);
      if (!kStoresGradient && args_.out[0]) Store(products[0], at);
      Rows values[kValues];
      if constexpr (kGradient) {
        Evaluate(inputs_, products[0][0], values);
        if (kStoresGradient && args_.out[0]) Store(values + 1, at);
        if (patch + 1 < kPatches && tile.PatchColumn(patch + 1) < columns())
          LoadInputs(tile, patch + 1);
      } else {
        Evaluate(products[0], products[0][0], values);
      }
#pragma unroll
      for (int v = 0; v < kValues; ++v) {
        if (!IsWanted(v)) continue;
        if (args_.casts) {
          writers_[v].Measure(values[v]);
          writers_[v].Cast(args_.values[v], values[v], at);
        } else {
          writers_[v].MeasureFinite(values[v]);
        }
      }
#pragma unroll
      for (int i = 0; i < (kPatches - 1) * kProducts * kPatchRows; ++i) {
        const int to = i / (kProducts * kPatchRows), p = i / kPatchRows % kProducts;
        products[to][p][i % kPatchRows] = products[to + 1][p][i % kPatchRows];
      }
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
  static constexpr bool kStoresGradient = kGradient && !kGated;
  static constexpr int kPatches = kColumns / kProducts / kPatchStride;

  __device__ uint32_t rows() const { return args_.products.lhs[0].vectors; }
  __device__ uint32_t columns() const { return args_.products.rhs[0].vectors; }
  __device__ bool IsWanted(int v) const { return args_.values[v].target.partial_amax; }

  // The blocks fill all the slots between them.
  __device__ static void FillSlots(const CastTarget& target, uint32_t bits, int thread) {
    if (!target.partial_amax) return;
    for (int i = blockIdx.x + thread * gridDim.x; i < kAmaxSlots;
         i += 2 * kGroupThreads * gridDim.x) {
      target.partial_amax[i] = __uint_as_float(bits);
    }
  }

  __device__ Place PlaceOf(const Tile& tile, int patch) const {
    return {uint32_t(tile.PatchRow()), uint32_t(tile.PatchColumn(patch)), rows(), columns()};
  }

  __device__ __forceinline__ void LoadInputs(const Tile& tile, int patch) {
#pragma unroll
    for (int i = 0; i < kInputs; ++i) {
      const auto* from =
          PlaceOf(tile, patch).In(static_cast<const __nv_bfloat16*>(args_.inputs[i]));
#pragma unroll
      for (int r = 0; r < kPatchRows; ++r)
        inputs_[i][r] = LoadWithLine(Stepped(from, r, 2 * columns()));
    }
  }

  __device__ __forceinline__ void Store(const Rows* patches, const Place& at) const {
#pragma unroll
    for (int p = 0; p < kProducts; ++p) {
      auto* to = reinterpret_cast<uint4*>(at.In(static_cast<__nv_bfloat16*>(args_.out[p])));
#pragma unroll
      for (int r = 0; r < kPatchRows; ++r) {
        __stcs(Stepped(to, r, 2 * columns()), reinterpret_cast<const uint4&>(patches[p][r]));
      }
    }
  }

  template <Activation kKind>
  __device__ __forceinline__ static void EvaluateAs(const Rows (&inputs)[kInputs],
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

  __device__ __forceinline__ void Evaluate(const Rows (&inputs)[kInputs], const Rows& cotangents,
                                           Rows (&out)[kValues]) const {
    using A = Activation;
    const A kind = args_.activation;
    if (kind == A::kSilu) return EvaluateAs<A::kSilu>(inputs, cotangents, out);
    if (kind == A::kGelu) return EvaluateAs<A::kGelu>(inputs, cotangents, out);
    if (kind == A::kGeluErf) return EvaluateAs<A::kGeluErf>(inputs, cotangents, out);
    if (kind == A::kQuickGelu) return EvaluateAs<A::kQuickGelu>(inputs, cotangents, out);
    if (kind == A::kRelu) return EvaluateAs<A::kRelu>(inputs, cotangents, out);
    if (kind == A::kSquaredRelu) return EvaluateAs<A::kSquaredRelu>(inputs, cotangents, out);
    EvaluateAs<A::kMaximum>(inputs, cotangents, out);
  }

  const Args& args_;
  ValueWriter writers_[kValues];
  Rows inputs_[kInputs];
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
