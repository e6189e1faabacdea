// Per-tensor FP8 casts. One read of the source gives both layouts, the amax and the column sums.
//
// A block covers a 128 x 128 tile in two slabs of 64 rows, and a thread 4 rows by 8 columns of a
// slab. It transposes its bytes in registers; swizzled shared memory then makes the stores wide.

#include "prologues.cuh"
#include "tile.cuh"

namespace te {
namespace {

constexpr int kThreads = kTileThreads;
constexpr int kWarps = kThreads / 32;
constexpr int kThreadRows = 4;
constexpr int kSlabRows = kThreads / kThreadsAcross * kThreadRows;
constexpr int kSlabs = kCastTile / kSlabRows;

__device__ float StoredScale(const CastTarget& target) {
  return target.stored_scale ? *target.stored_scale : 0.f;
}

// Zeroes the amax outputs, and finds the finite amax of whatever has no scale yet.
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
  if (args.measured) return;
  if (!needed) {
    // A caller that only measures passes the slots on, so they must hold something.
    for (int o = 0; o < P::kOutputs; ++o) {
      WritePartialAmax(0.f, args.targets[o].partial_amax, scratch[o]);
    }
    return;
  }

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
    Patch<P, kThreadRows> patch;
    patch.Load(source, row, col);
    const P prologue = PrologueAt<P>(source, patch.Clamp(source, row), col);
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      Floats values[P::kOutputs];
      prologue(source, patch.Clamp(source, row + r), patch.inputs[r], values);
#pragma unroll
      for (int o = 0; o < P::kOutputs; ++o) UpdateFiniteAmax(amax[o], values[o]);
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
  return CurrentScale(amax, Largest(args.e5m2), args.power_of_two);
}

template <class P>
__global__ void __launch_bounds__(kThreads, P::kInputs == 1 ? 3 : 2)
    CastKernel(const __grid_constant__ CastArgs args) {
  constexpr int kOutputs = P::kOutputs;
  __shared__ TransposedTile transposed[kOutputs];
  __shared__ alignas(16) TileSums tile_sums[kOutputs + kHasGate<P>];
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
  constexpr int kAhead = sizeof(Patch<P, kThreadRows>) <= 64 ? kSlabs : 1;
  Patch<P, kThreadRows> patches[kAhead];
#pragma unroll
  for (int i = 0; i < kAhead; ++i) patches[i].Load(source, row0 + i * kSlabRows + thread_row, col);
  const P prologue = PrologueAt<P>(source, row0, col);

  float scales[kOutputs], amax[kOutputs] = {};
  Floats sums[kOutputs] = {};
#pragma unroll
  for (int o = 0; o < kOutputs; ++o) scales[o] = ChooseScale(args, args.targets[o], scratch[0][o]);

#pragma unroll kAhead
  for (int slab = 0; slab < kSlabs; ++slab) {
    const int tile_row = slab * kSlabRows + thread_row;
    Patch<P, kThreadRows>& patch = patches[slab % kAhead];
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
        bytes[o][r] = Encode(args.e5m2, values[o], [&](int) { return scales[o]; });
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

  if constexpr (kHasGate<P>) tile_sums[kOutputs].Write(prologue.sums, thread_col);
  uint32_t tile_amax[kOutputs];
#pragma unroll
  for (int o = 0; o < kOutputs; ++o) {
    if (args.targets[o].column_sum) tile_sums[o].Write(sums[o], thread_col);
    // Its barrier also publishes the transposed tile and the sums.
    tile_amax[o] = BlockMax(__float_as_uint(amax[o]), scratch[1][o]);
  }
  if constexpr (kHasGate<P>) {
    if (float* parts = source.gate_grad) {
      tile_sums[kOutputs].Flush(parts + row0 / kCastTile * source.cols, col0, source.cols);
    }
  }
#pragma unroll
  for (int o = 0; o < kOutputs; ++o) {
    const CastTarget& target = args.targets[o];
    if (target.columnwise) {
      transposed[o].Flush(target.columnwise, args.columnwise_pitch, source.cols, row0, col0);
    }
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
      CastArgs measuring = args;
      measuring.source.factor_grad = nullptr;
      MeasureKernel<P><<<blocks, kThreads, 0, stream>>>(measuring);
    }
    if (first.scale_inv) CastKernel<P><<<across * down, kThreads, 0, stream>>>(args);
    return cudaGetLastError();
  });
  if (error != cudaSuccess) return error;
  return LaunchColumnSums({first.partial_sums, first.column_sum},
                          {second.partial_sums, second.column_sum}, down, source.cols, stream);
}

}  // namespace te
