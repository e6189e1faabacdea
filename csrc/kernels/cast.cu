// Per-tensor FP8 casts. One read of the source gives both layouts, the amax and the column sums.
//
// A block covers a 128 x 128 tile in two slabs of 64 rows, and a thread 4 rows by 8 columns of a
// slab. It transposes its bytes in registers; swizzled shared memory then makes the stores wide.

#include <cuda_fp8.h>

#include <cfloat>

#include "prologues.cuh"

namespace te {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;
constexpr int kThreadRows = 4;
constexpr int kThreadsAcross = kCastTile / kLanes;
constexpr int kSlabRows = kThreads / kThreadsAcross * kThreadRows;
constexpr int kSlabs = kCastTile / kSlabRows;

// A thread's share of a slab. Past an edge it repeats the last row or columns, which keeps the
// loads unconditional and leaves the amax alone.
template <class P>
struct Patch {
  using T = typename P::Element;
  Vec<T> inputs[kThreadRows][P::kInputs];

  __device__ static int64_t Clamp(const Source& source, int64_t row) {
    return min(row, source.rows - 1);
  }
  __device__ void Load(const Source& source, int64_t row, int64_t col) {
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const int64_t offset = Clamp(source, row + r) * source.cols + col;
#pragma unroll
      for (int i = 0; i < P::kInputs; ++i) inputs[r][i] = Vec<T>::Load(source.inputs[i], offset);
    }
  }
};

__device__ float StoredScale(const CastTarget& target) {
  return target.stored_scale ? *target.stored_scale : 0.f;
}

// Zeroes the amax outputs, and finds the amax of whatever has no scale yet.
template <class P>
__global__ void __launch_bounds__(kThreads) MeasureKernel(const __grid_constant__ CastArgs args) {
  __shared__ uint32_t scratch[P::kOutputs][kWarps];
  const Source& source = args.source;
  bool needed = false;
#pragma unroll
  for (int o = 0; o < P::kOutputs; ++o) {
    const CastTarget& target = args.targets[o];
    if (target.amax && blockIdx.x == 0 && threadIdx.x == 0) *target.amax = 0.f;
    needed |= StoredScale(target) == 0.f;
  }
  if (!needed || args.measured) return;

  const int across = CeilDiv(source.cols, kCastTile);
  const int slabs = across * CeilDiv(source.rows, kSlabRows);
  float amax[P::kOutputs] = {};
  // Backwards: the end of the tensor was written last, and the cast reads its start first.
  for (int slab = slabs - 1 - blockIdx.x; slab >= 0; slab -= gridDim.x) {
    const int64_t row =
        int64_t{slab / across} * kSlabRows + threadIdx.x / kThreadsAcross * kThreadRows;
    const int64_t col =
        min(int64_t{slab % across} * kCastTile + threadIdx.x % kThreadsAcross * kLanes,
            source.cols - kLanes);
    Patch<P> patch;
    patch.Load(source, row, col);
    const P prologue(source, col);
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      Floats values[P::kOutputs];
      prologue(source, patch.Clamp(source, row + r), patch.inputs[r], values);
#pragma unroll
      for (int o = 0; o < P::kOutputs; ++o) UpdateAmax(amax[o], values[o]);
    }
  }
#pragma unroll
  for (int o = 0; o < P::kOutputs; ++o) {
    WritePartialAmax(amax[o], args.targets[o].partial_amax, scratch[o]);
  }
}

__device__ float ChooseScale(const CastArgs& args, const CastTarget& target, uint32_t* scratch) {
  const float stored = StoredScale(target);
  if (stored != 0.f) return stored;
  static_assert(kAmaxSlots == 4 * kThreads);
  const uint4 slots = reinterpret_cast<const uint4*>(target.partial_amax)[threadIdx.x];
  const float amax =
      __uint_as_float(BlockMax(max(max(slots.x, slots.y), max(slots.z, slots.w)), scratch));
  if (!(amax > 0.f && amax <= FLT_MAX)) return 1.f;
  const float scale = fminf(__fdiv_rn(args.e5m2 ? 57344.f : 448.f, amax), FLT_MAX);
  return args.power_of_two ? __uint_as_float(__float_as_uint(scale) & 0x7f800000u) : scale;
}

template <__nv_fp8_interpretation_t kFormat>
__device__ uint2 Encode(const Floats& values, float scale) {
  uint32_t pairs[kLanes / 2];
#pragma unroll
  for (int i = 0; i < kLanes / 2; ++i) {
    // Adding 0 * x turns an infinite x into NaN, where the conversion would saturate it.
    const float a = values[2 * i], b = values[2 * i + 1];
    const float2 scaled = {__fmaf_rn(a, 0.f, __fmul_rn(a, scale)),
                           __fmaf_rn(b, 0.f, __fmul_rn(b, scale))};
    pairs[i] = __nv_cvt_float2_to_fp8x2(scaled, __NV_SATFINITE, kFormat);
  }
  return {__byte_perm(pairs[0], pairs[1], 0x5410), __byte_perm(pairs[2], pairs[3], 0x5410)};
}

__device__ void Transpose4x4(uint32_t a, uint32_t b, uint32_t c, uint32_t d, uint32_t* columns) {
  const uint32_t ab_low = __byte_perm(a, b, 0x5140), ab_high = __byte_perm(a, b, 0x7362);
  const uint32_t cd_low = __byte_perm(c, d, 0x5140), cd_high = __byte_perm(c, d, 0x7362);
  columns[0] = __byte_perm(ab_low, cd_low, 0x5410);
  columns[1] = __byte_perm(ab_low, cd_low, 0x7632);
  columns[2] = __byte_perm(ab_high, cd_high, 0x5410);
  columns[3] = __byte_perm(ab_high, cd_high, 0x7632);
}

// A tile's bytes, column by column. Word w of column c sits at w ^ (c / 8 * 2), so that neither
// the 4-byte writes nor the 16-byte reads meet in a bank.
struct alignas(16) TransposedTile {
  uint32_t words[kCastTile][kCastTile / 4];

  __device__ void Write(const uint2 (&rows)[kThreadRows], int tile_row, int thread_col) {
    uint32_t columns[kLanes];
    Transpose4x4(rows[0].x, rows[1].x, rows[2].x, rows[3].x, columns);
    Transpose4x4(rows[0].y, rows[1].y, rows[2].y, rows[3].y, columns + 4);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      words[thread_col * kLanes + i][(tile_row / 4) ^ (thread_col * 2)] = columns[i];
    }
  }

  __device__ void Flush(const CastArgs& args, uint8_t* to, int64_t row0, int64_t col0) const {
    constexpr int kChunks = kCastTile / 16;
    const int chunk = threadIdx.x % kChunks;
    const int64_t row = row0 + chunk * 16;
#pragma unroll
    for (int i = 0; i < kCastTile * kChunks / kThreads; ++i) {
      const int c = i * (kThreads / kChunks) + threadIdx.x / kChunks;
      uint4 bytes = reinterpret_cast<const uint4*>(words[c])[chunk ^ (c / 16)];
      if (c & 8) bytes = {bytes.z, bytes.w, bytes.x, bytes.y};
      if (row < args.columnwise_pitch && col0 + c < args.source.cols) {
        *reinterpret_cast<uint4*>(to + (col0 + c) * args.columnwise_pitch + row) = bytes;
      }
    }
  }
};

// A tile's column sums, added in a fixed order.
struct TileSums {
  float by_warp[kWarps][kCastTile];

  __device__ void Write(Floats& sums, int thread_col) {
#pragma unroll
    for (int i = 0; i < kLanes; ++i) sums[i] += __shfl_xor_sync(kFullWarp, sums[i], 16);
    if (threadIdx.x % 32 < kThreadsAcross) {
      *reinterpret_cast<Vec<float>*>(by_warp[threadIdx.x / 32] + thread_col * kLanes) =
          Vec<float>::Pack(sums);
    }
  }

  __device__ void Flush(float* to, int64_t col0, int64_t cols) const {
    if (threadIdx.x >= kCastTile || col0 + threadIdx.x >= cols) return;
    float sum = 0.f;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) sum += by_warp[warp][threadIdx.x];
    to[col0 + threadIdx.x] = sum;
  }
};

template <class P>
__global__ void __launch_bounds__(kThreads, P::kInputs == 1 ? 3 : 2)
    CastKernel(const __grid_constant__ CastArgs args) {
  constexpr int kOutputs = P::kOutputs;
  __shared__ TransposedTile transposed[kOutputs];
  __shared__ alignas(16) TileSums tile_sums[kOutputs];
  __shared__ uint32_t scratch[2][kOutputs][kWarps];

  const Source& source = args.source;
  const unsigned across = CeilDiv(source.cols, kCastTile);
  const int64_t row0 = int64_t{blockIdx.x / across} * kCastTile;
  const int64_t col0 = int64_t{blockIdx.x % across} * kCastTile;
  const int thread_col = threadIdx.x % kThreadsAcross;
  const int thread_row = threadIdx.x / kThreadsAcross * kThreadRows;
  const bool inside = col0 + thread_col * kLanes < source.cols;
  const int64_t col = inside ? col0 + thread_col * kLanes : source.cols - kLanes;

  // Where registers allow, the whole tile is in flight before the scale is known.
  constexpr int kAhead = sizeof(Patch<P>) <= 64 ? kSlabs : 1;
  Patch<P> patches[kAhead];
#pragma unroll
  for (int i = 0; i < kAhead; ++i) patches[i].Load(source, row0 + i * kSlabRows + thread_row, col);
  const P prologue(source, col);

  float scales[kOutputs], amax[kOutputs] = {};
  Floats sums[kOutputs] = {};
#pragma unroll
  for (int o = 0; o < kOutputs; ++o) scales[o] = ChooseScale(args, args.targets[o], scratch[0][o]);

#pragma unroll kAhead
  for (int slab = 0; slab < kSlabs; ++slab) {
    const int tile_row = slab * kSlabRows + thread_row;
    Patch<P>& patch = patches[slab % kAhead];
    if (slab >= kAhead) patch.Load(source, row0 + tile_row, col);
    uint2 bytes[kOutputs][kThreadRows];
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const int64_t row = row0 + tile_row + r;
      Floats values[kOutputs];
      prologue(source, patch.Clamp(source, row), patch.inputs[r], values);
#pragma unroll
      for (int o = 0; o < kOutputs; ++o) {
        const CastTarget& target = args.targets[o];
        UpdateAmax(amax[o], values[o]);
        bytes[o][r] = args.e5m2 ? Encode<__NV_E5M2>(values[o], scales[o])
                                : Encode<__NV_E4M3>(values[o], scales[o]);
        if (row >= source.rows || !inside) continue;
        if (target.rowwise) {
          *reinterpret_cast<uint2*>(target.rowwise + row * source.cols + col) = bytes[o][r];
        }
        if (target.column_sum) {
#pragma unroll
          for (int i = 0; i < kLanes; ++i) sums[o][i] += values[o][i];
        }
      }
    }
#pragma unroll
    for (int o = 0; o < kOutputs; ++o) {
      if (args.targets[o].columnwise) transposed[o].Write(bytes[o], tile_row, thread_col);
    }
  }

  uint32_t tile_amax[kOutputs];
#pragma unroll
  for (int o = 0; o < kOutputs; ++o) {
    if (args.targets[o].column_sum) tile_sums[o].Write(sums[o], thread_col);
    // Its barrier also publishes the transposed tile and the sums.
    tile_amax[o] = BlockMax(__float_as_uint(amax[o]), scratch[1][o]);
  }
#pragma unroll
  for (int o = 0; o < kOutputs; ++o) {
    const CastTarget& target = args.targets[o];
    if (target.columnwise) transposed[o].Flush(args, target.columnwise, row0, col0);
    if (target.column_sum) {
      tile_sums[o].Flush(target.partial_sums + row0 / kCastTile * source.cols, col0, source.cols);
    }
    if (threadIdx.x != 0) continue;
    if (target.amax) atomicMax(reinterpret_cast<uint32_t*>(target.amax), tile_amax[o]);
    if (blockIdx.x == 0) *target.scale_inv = __frcp_rn(scales[o]);
  }
}

}  // namespace

cudaError_t LaunchCast(const CastArgs& args, cudaStream_t stream) {
  const Source& source = args.source;
  const CastTarget &first = args.targets[0], &second = args.targets[1];
  const int64_t across = CeilDiv(source.cols, kCastTile), down = CeilDiv(source.rows, kCastTile);
  const cudaError_t error = WithPrologue(source, [&](auto tag) {
    using P = typename decltype(tag)::Type;
    if (!args.measured || first.amax) {
      const int64_t slabs = across * CeilDiv(source.rows, kSlabRows);
      const int blocks =
          ResidentBlocks(MeasureKernel<P>, kThreads, std::min<int64_t>(slabs, kAmaxSlots));
      MeasureKernel<P><<<blocks, kThreads, 0, stream>>>(args);
    }
    CastKernel<P><<<across * down, kThreads, 0, stream>>>(args);
    return cudaGetLastError();
  });
  if (error != cudaSuccess) return error;
  return LaunchColumnSums({first.partial_sums, first.column_sum},
                          {second.partial_sums, second.column_sum}, down, source.cols, stream);
}

}  // namespace te
