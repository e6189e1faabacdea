// Casts with a scale for each block or vector. One read of the source gives both layouts.
//
// A block of threads covers a 128 x 128 tile of one of the source's matrices, and a thread holds
// 8 x 8 values. For each layout the threads pool their maxima in shared memory, work out each scale
// once, and encode. The prologue is chosen at run time, so that the rest is compiled only once.

#include "block_rules.cuh"
#include "prologues.cuh"

namespace te {
namespace {

using Values = Floats[8];
constexpr int kChunks = kCastTile / 8;

// A thread's place. A vector is a row in the row-wise layout, and a column in the other.
struct Place {
  int64_t row0, col0;
  int down, across;

  __device__ int64_t row(int r) const { return row0 + down * 8 + r; }
  __device__ int64_t col() const { return col0 + across * kLanes; }
};

struct Shared {
  // For each run of 8 elements and each vector: first its amax, then its block's multiplier.
  // The padding keeps a warp's 16-byte writes out of each other's banks.
  alignas(16) float runs[2][kChunks][kCastTile + 4];
  TransposedTile transposed;
  alignas(16) TileSums sums;
  uint32_t scratch[2][kTileWarps];
};

// Every thread must call it.
__device__ void WriteGateGradient(const Source& source, const Place& at, Floats& sums) {
  __shared__ alignas(16) TileSums tile;
  tile.Write(sums, at.across);
  __syncthreads();
  tile.Flush(source.gate_grad + at.row0 / kCastTile * source.cols, at.col0, source.cols);
}

// Elements outside the matrix are zero.
template <class P, bool kMayGather = false>
__device__ __forceinline__ void Compute(const Source& source, const Place& at, int output,
                                        Values& values) {
  constexpr int kBytes = sizeof(Patch<P, 1>), kAhead = kBytes <= 32 ? 8 : kBytes <= 48 ? 4 : 2;
  const int64_t col = min(at.col(), source.cols - kLanes);
  const P prologue = PrologueAt<P>(source, at.row0, col);
  const auto picked = [&](int r) -> int64_t {
    const int64_t row = Patch<P, 1>::Clamp(source, at.row(r));
    return kMayGather && source.index ? __ldg(source.index + row) : row;
  };
  const auto read = [&](int r) { return kMayGather ? max(picked(r), int64_t{0}) : picked(r); };
#pragma unroll
  for (int first = 0; first < 8; first += kAhead) {
    Patch<P, kAhead> patch;
#pragma unroll
    for (int r = 0; r < kAhead; ++r) patch.LoadRow(source, r, read(first + r), col);
#pragma unroll
    for (int r = 0; r < kAhead; ++r) {
      Floats both[P::kOutputs];
      prologue(source, read(first + r), patch.inputs[r], both);
      const bool absent = kMayGather && picked(first + r) < 0;
#pragma unroll
      for (int i = 0; i < kLanes; ++i) {
        values[first + r][i] = absent ? 0.f : output ? both[P::kOutputs - 1][i] : both[0][i];
      }
    }
  }
  if constexpr (kHasGate<P>) {
    if (source.gate_grad) WriteGateGradient(source, at, prologue.sums);
  }
  if (at.row(7) < source.rows && at.col() < source.cols) return;
#pragma unroll
  for (int r = 0; r < 8; ++r) {
    if (at.row(r) >= source.rows || at.col() >= source.cols) Vec<float>{}.Unpack(values[r]);
  }
}

template <class T>
__device__ __forceinline__ void ComputeAny(const Source& source, const Place& at, int output,
                                           Values& values) {
  switch (source.prologue) {
    case Prologue::kNone:
      return Compute<Unchanged<T>>(source, at, output, values);
    case Prologue::kNorm:
      return Compute<Normalized<T>>(source, at, output, values);
    case Prologue::kActivation:
      return Compute<Activated<T, false, false>>(source, at, output, values);
    case Prologue::kGated:
      return Compute<Activated<T, true, false>>(source, at, output, values);
    case Prologue::kActivationGrad:
      return Compute<Activated<T, false, true>>(source, at, output, values);
    default:
      return Compute<Activated<T, true, true>>(source, at, output, values);
  }
}

// Stands for the element type in the kernel that takes experts' sources.
struct Experts {};

template <>
__device__ __forceinline__ void ComputeAny<Experts>(const Source& source, const Place& at,
                                                    int output, Values& values) {
  switch (source.prologue) {
    case Prologue::kNone:
      return Compute<Unchanged<__nv_bfloat16>, true>(source, at, output, values);
    case Prologue::kActivation:
      return Compute<ExpertActivated<false, false>, true>(source, at, output, values);
    case Prologue::kGated:
      return Compute<ExpertActivated<true, false>, true>(source, at, output, values);
    case Prologue::kActivationGrad:
      return Compute<ExpertActivated<false, true>, true>(source, at, output, values);
    default:
      return Compute<ExpertActivated<true, true>, true>(source, at, output, values);
  }
}

// The same for sources that look up a vector for each row. With the others, these would spill.
struct Examples {};

template <>
__device__ __forceinline__ void ComputeAny<Examples>(const Source& source, const Place& at,
                                                     int output, Values& values) {
  if (source.gate) return Compute<GateGradient<__nv_bfloat16>>(source, at, output, values);
  Compute<ModulatedNorm<__nv_bfloat16>>(source, at, output, values);
}

__device__ float MaxKeepingNan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

template <bool kColumnwise>
class LayoutCast {
 public:
  __device__ LayoutCast(const BlockCastArgs& args, const BlockLayout& layout, const Place& at,
                        Shared& shared)
      : args_(args),
        rule_(args.rule),
        layout_(layout),
        at_(at),
        shared_(shared),
        runs_(shared.runs[kColumnwise]) {}

  __device__ __forceinline__ void Measure(const Values& values) const {
    Floats amaxes;
    RunAmaxes(values, amaxes);
    uint32_t* out = reinterpret_cast<uint32_t*>(layout_.amax);
    if (rule_.length) {
      float amax = 0.f;
      UpdateAmax(amax, amaxes);
      const uint32_t bits = BlockMax(__float_as_uint(amax), shared_.scratch[kColumnwise]);
      if (threadIdx.x == 0) atomicMax(out, bits);
      return;
    }
    Publish(amaxes);
    const int64_t vector = first_vector() + threadIdx.x;
    if (threadIdx.x < kCastTile && vector < vectors()) {
      atomicMax(out + vector, __float_as_uint(Pooled(0, kChunks, threadIdx.x)));
    }
  }

  __device__ __forceinline__ void Cast(Values& values, const uint32_t* key) const {
    // E2M1 has no NaN: the tensor's scale shows the fault, and the elements are zero.
    const bool two_level = rule_.scale_format == ScaleFormat::kE4M3;
    const bool blank = two_level && !(*layout_.amax <= FLT_MAX);
    if (rule_.length) {
      Floats amaxes;
      RunAmaxes(values, amaxes);
      if (rule_.square) Spread(amaxes);
      Publish(amaxes);
    }
    ChooseScales(blank);
    __syncthreads();
    Floats scales;
    reinterpret_cast<const Vec<float>*>(own_runs())->Unpack(scales);

    uint2 bytes[8] = {};
    if (!two_level) {
#pragma unroll
      for (int r = 0; r < 8; ++r) {
        bytes[r] =
            Encode(rule_.e5m2, values[r], [&](int i) { return scales[kColumnwise ? i : r]; });
      }
    } else if (!blank && rule_.stochastic) {
      EncodeE2M1<true>(values, scales, Mix(*key + kColumnwise + __float_as_uint(*layout_.amax)),
                       bytes);
    } else if (!blank) {
      EncodeE2M1<false>(values, scales, 0, bytes);
    }
    Store(bytes);
  }

 private:
  __device__ int64_t vectors() const { return kColumnwise ? args_.source.cols : args_.source.rows; }
  __device__ int64_t depth() const { return kColumnwise ? args_.source.rows : args_.source.cols; }
  __device__ int64_t first_vector() const { return kColumnwise ? at_.col0 : at_.row0; }
  __device__ float* own_runs() const {
    return kColumnwise ? runs_[at_.down] + at_.across * 8 : runs_[at_.across] + at_.down * 8;
  }

  // A float32 scale comes from the finite elements. The other formats show the rest in a scale.
  __device__ __forceinline__ void RunAmaxes(const Values& values, Floats& amaxes) const {
    const auto each_run = [&](auto larger) {
#pragma unroll
      for (int v = 0; v < 8; ++v) {
        amaxes[v] = 0.f;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          amaxes[v] = larger(amaxes[v], fabsf(kColumnwise ? values[i][v] : values[v][i]));
        }
      }
    };
    each_run([](float amax, float x) { return MaxKeepingNan(amax, x); });
    float peak = 0.f;
    UpdateAmax(peak, amaxes);
    if (__builtin_expect(peak <= FLT_MAX, 1) || rule_.scale_format != ScaleFormat::kF32) return;
    each_run([](float amax, float x) { return x <= FLT_MAX ? fmaxf(amax, x) : amax; });
  }

  // Gives every vector of a square block the block's amax.
  __device__ void Spread(Floats& amaxes) const {
    float amax = 0.f;
    UpdateAmax(amax, amaxes);
    uint32_t bits = __float_as_uint(amax);
    bits = rule_.length == kCastTile
               ? BlockMax(bits, shared_.scratch[kColumnwise])
               : max(bits, __shfl_xor_sync(kFullWarp, bits, kColumnwise ? 1 : 16));
#pragma unroll
    for (int v = 0; v < 8; ++v) amaxes[v] = __uint_as_float(bits);
  }

  __device__ void Publish(const Floats& amaxes) const {
    *reinterpret_cast<Vec<float>*>(own_runs()) = Vec<float>::Pack(amaxes);
    __syncthreads();
  }

  __device__ float Pooled(int first_run, int count, int vector) const {
    float amax = 0.f;
#pragma unroll 2
    for (int run = 0; run < count; ++run)
      amax = MaxKeepingNan(amax, runs_[first_run + run][vector]);
    return amax;
  }

  __device__ void ChooseScales(bool blank) const {
    // A whole vector is one block, however many tiles it crosses.
    const int shift = rule_.length ? __ffs(rule_.length) - 1 : 62;
    const int runs = rule_.length ? rule_.length / 8 : kChunks;
    const int width_shift = rule_.square ? shift : 0;
    const int v = threadIdx.x % kCastTile;
    const int64_t vector = first_vector() + v, start = kColumnwise ? at_.row0 : at_.col0;
    const bool writes = vector < vectors() && (v & ((1 << width_shift) - 1)) == 0;
    const int64_t scale_rows = ((vectors() - 1) >> width_shift) + 1, row = vector >> width_shift;
    const int64_t blocks = ((depth() - 1) >> shift) + 1;
    const float tensor_scale =
        rule_.scale_format == ScaleFormat::kE4M3 ? TensorScale(*layout_.amax) : 1.f;

    for (int run = threadIdx.x / kCastTile * runs; run < kChunks; run += 2 * runs) {
      const float amax =
          rule_.length ? Pooled(run, runs, v) : layout_.amax[min(vector, vectors() - 1)];
      const BlockScale scale = rule_.scale_format == ScaleFormat::kF32 ? FloatScale(amax, rule_)
                               : rule_.scale_format == ScaleFormat::kE8M0
                                   ? ExponentScale(amax, rule_)
                                   : TwoLevelScale(blank ? 0.f : amax, tensor_scale);
#pragma unroll 2
      for (int i = 0; i < runs; ++i) runs_[run + i][v] = scale.multiplier;
      const int64_t block = (start + run * 8) >> shift;
      if (!writes || block >= blocks || (!rule_.length && start)) continue;
      if (rule_.scale_format == ScaleFormat::kF32) {
        static_cast<uint32_t*>(layout_.scales)[block * scale_rows + row] = scale.stored;
      } else {
        static_cast<uint8_t*>(layout_.scales)[row * blocks + block] = scale.stored;
      }
    }
  }

  template <bool kStochastic>
  __device__ __forceinline__ void EncodeE2M1(const Values& values, const Floats& scales,
                                             uint32_t key, uint2 (&bytes)[8]) const {
#pragma unroll
    for (int r = 0; r < 8; ++r) {
      Floats rounded;
#pragma unroll
      for (int i = 0; i < kLanes; ++i) {
        const float x = values[r][i];
        const float noise = kStochastic ? Noise(key, at_.row(r), at_.col() + i, x) : 0.f;
        rounded[i] = RoundE2M1<kStochastic>(__fmul_rn(x, scales[kColumnwise ? i : r]), noise);
      }
      bytes[r] = ToBytes<__NV_E4M3>(rounded);
    }
  }

  __device__ __forceinline__ void Store(const uint2 (&bytes)[8]) const {
    const Source& source = args_.source;
    if constexpr (kColumnwise) {
      shared_.transposed.Write(bytes, at_.down * 8, at_.across);
      shared_.transposed.Write(bytes + 4, at_.down * 8 + 4, at_.across);
      __syncthreads();
      shared_.transposed.Flush(layout_.data, args_.columnwise_pitch, source.cols, at_.row0,
                               at_.col0);
    } else {
#pragma unroll
      for (int r = 0; r < 8; ++r) {
        if (at_.row(r) >= source.rows || at_.col() >= source.cols) break;
        *reinterpret_cast<uint2*>(layout_.data + at_.row(r) * source.cols + at_.col()) = bytes[r];
      }
    }
  }

  const BlockCastArgs& args_;
  const BlockRule& rule_;
  const BlockLayout& layout_;
  const Place& at_;
  Shared& shared_;
  float (&runs_)[kChunks][kCastTile + 4];
};

template <class T>
__global__ void __launch_bounds__(kTileThreads, 2)
    BlockCastKernel(const __grid_constant__ BlockCastArgs args) {
  __shared__ Shared shared;
  const Source& source = args.source;
  // The two matrices of a tile are cast side by side, so that the second reads from the cache.
  const bool paired = source.prologue == Prologue::kGatedGrad;
  const unsigned output = blockIdx.x & paired, across = CeilDiv(source.cols, kCastTile);
  // Measuring goes backwards: the end was written last, and the cast reads the start first.
  const unsigned tile = (args.measure ? gridDim.x - 1 - blockIdx.x : blockIdx.x) >> paired;
  const Place at = {int64_t{tile / across} * kCastTile, int64_t{tile % across} * kCastTile,
                    int(threadIdx.x / kThreadsAcross), int(threadIdx.x % kThreadsAcross)};
  const auto& target = args.targets[output];

  Values values;
  ComputeAny<T>(source, at, output, values);
  if (target.column_sum) {
    Floats sums = {};
#pragma unroll
    for (int i = 0; i < 8 * kLanes; ++i) sums[i % kLanes] += values[i / kLanes][i % kLanes];
    shared.sums.Write(sums, at.across);
    __syncthreads();
    shared.sums.Flush(target.partial_sums + at.row0 / kCastTile * source.cols, at.col0,
                      source.cols);
  }
  if (target.rowwise.data || target.rowwise.amax) {
    const LayoutCast<false> rowwise(args, target.rowwise, at, shared);
    args.measure ? rowwise.Measure(values) : rowwise.Cast(values, target.key);
  }
  if (target.columnwise.data || target.columnwise.amax) {
    if (args.rule.hadamard) RotateRows(values);
    const LayoutCast<true> columnwise(args, target.columnwise, at, shared);
    args.measure ? columnwise.Measure(values) : columnwise.Cast(values, target.key);
  }
}

}  // namespace

cudaError_t LaunchBlockCast(const BlockCastArgs& args, cudaStream_t stream) {
  const Source& source = args.source;
  const int outputs = source.prologue == Prologue::kGatedGrad ? 2 : 1;
  const int64_t down = CeilDiv(source.rows, kCastTile), across = CeilDiv(source.cols, kCastTile);
  const bool by_row = source.gate || source.prologue == Prologue::kModulatedNorm;
  if (by_row && source.dtype != DType::kBF16) return cudaErrorInvalidValue;
  const auto zero = [&](float* amax, int64_t vectors) {
    if (amax) cudaMemsetAsync(amax, 0, sizeof(float) * (args.rule.length ? 1 : vectors), stream);
  };
  for (int o = 0; o < outputs && args.measure; ++o) {
    zero(args.targets[o].rowwise.amax, source.rows);
    zero(args.targets[o].columnwise.amax, source.cols);
  }
  const auto launch = [&](auto element) {
    BlockCastKernel<decltype(element)><<<down * across * outputs, kTileThreads, 0, stream>>>(args);
    return cudaGetLastError();
  };
  const cudaError_t error = by_row                 ? launch(Examples{})
                            : IsForExperts(source) ? launch(Experts{})
                                                   : WithType(source.dtype, launch);
  if (error != cudaSuccess) return error;
  const auto &first = args.targets[0], &second = args.targets[1];
  return LaunchColumnSums({first.partial_sums, first.column_sum},
                          {second.partial_sums, second.column_sum}, down, source.cols, stream);
}

}  // namespace te
