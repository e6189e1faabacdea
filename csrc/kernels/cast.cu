// Per-tensor FP8 casts. One read of the source gives both layouts, the amax and the column sums.
//
// A block covers a 128 x 128 tile in two slabs of 64 rows, and a thread 4 rows by 8 columns of a
// slab. It transposes its bytes in registers; swizzled shared memory then makes the stores wide.

#include "overlap.cuh"
#include "prologues.cuh"
#include "scales.cuh"

namespace te {
namespace {

constexpr int kThreads = kTileThreads;
constexpr int kWarps = kThreads / 32;
constexpr int kThreadRows = 4;
constexpr int kSlabRows = kThreads / kThreadsAcross * kThreadRows;
constexpr int kSlabs = kCastTile / kSlabRows;

constexpr int kSampleSlabs = kSampleRows / kSlabRows;

struct Targets {
  CastTarget each[3];
};

__global__ void ResetKernel(const __grid_constant__ Targets targets) {
  LetNextKernelStart();
  Reset(targets.each[threadIdx.x]);
}

// Zeroes the amax outputs, and finds the finite amax of whatever needs one, or of its sample.
template <class P>
__global__ void __launch_bounds__(kThreads) MeasureKernel(const __grid_constant__ CastArgs args) {
  __shared__ uint32_t scratch[P::kOutputs][kWarps];
  const Source& source = args.source;
  if (args.targets[0].scale_inv) LetNextKernelStart();
  bool needed = false;
#pragma unroll
  for (int o = 0; o < P::kOutputs; ++o) {
    if (blockIdx.x == 0 && threadIdx.x == 0) Reset(args.targets[o]);
    needed |= NeedsAmax(args.rule, args.targets[o]);
  }
  if (!needed) {
    // A caller that only measures passes the slots on, so they must hold something.
    for (int o = 0; o < P::kOutputs; ++o) {
      WritePartialAmax(0.f, args.targets[o].partial_amax, scratch[o]);
    }
    return;
  }

  // A sample has one tile of columns from each run of rows, along the diagonal.
  const bool sampled = args.targets[0].seen;
  const int tiles = CeilDiv(source.cols, kCastTile), runs = CeilDiv(source.rows, kSampleRows);
  const int across = sampled ? 1 : tiles, slabs = across * CeilDiv(source.rows, kSlabRows);
  float amax[P::kOutputs] = {};
  // Backwards: the end of the tensor was written last, and the cast reads its start first.
  for (int slab = slabs - 1 - blockIdx.x; slab >= 0; slab -= gridDim.x) {
    const int64_t row =
        int64_t{slab / across} * kSlabRows + threadIdx.x / kThreadsAcross * kThreadRows;
    const int64_t tile = sampled ? int64_t{slab / kSampleSlabs} * tiles / runs : slab % across;
    const int64_t col =
        min(tile * kCastTile + threadIdx.x % kThreadsAcross * kLanes, source.cols - kLanes);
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

__device__ __forceinline__ float FirstScale(const CastArgs& args, int output, uint32_t* scratch) {
  const CastTarget& target = args.targets[output];
  return FirstScale(args.rule, target, [&] {
    static_assert(kAmaxSlots == 4 * kThreads);
    const uint4 slots = __ldcg(reinterpret_cast<const uint4*>(target.partial_amax) + threadIdx.x);
    return __uint_as_float(BlockMax(max(max(slots.x, slots.y), max(slots.z, slots.w)), scratch));
  });
}

// A first pass chooses its `scales` here, and a repair is given them.
template <class P, bool kRepairs>
__device__ __forceinline__ void CastTile(const CastArgs& args, unsigned tile,
                                         float (&scales)[P::kOutputs]) {
  constexpr int kOutputs = P::kOutputs;
  __shared__ TransposedTile transposed[kOutputs];
  __shared__ alignas(16) TileSums tile_sums[kOutputs + kHasGate<P>];
  __shared__ uint32_t scratch[2][kOutputs][kWarps];

  const Source& source = args.source;
  const unsigned across = CeilDiv(source.cols, kCastTile);
  const int64_t row0 = int64_t{tile / across} * kCastTile;
  const int64_t col0 = int64_t{tile % across} * kCastTile;
  const int thread_col = threadIdx.x % kThreadsAcross;
  const int thread_row = threadIdx.x / kThreadsAcross * kThreadRows;
  const bool inside = col0 + thread_col * kLanes < source.cols;
  const int64_t col = inside ? col0 + thread_col * kLanes : source.cols - kLanes;

  // Where registers allow, the whole tile is in flight before the scale is known.
  constexpr int kAhead = !kRepairs && sizeof(Patch<P, kThreadRows>) <= 64 ? kSlabs : 1;
  Patch<P, kThreadRows> patches[kAhead];
#pragma unroll
  for (int i = 0; i < kAhead; ++i) patches[i].Load(source, row0 + i * kSlabRows + thread_row, col);
  const P prologue = PrologueAt<P>(source, row0, col);

  if constexpr (!kRepairs) {
    AwaitKernelBefore();
    if (args.targets[0].seen && args.passes == Passes::kAll) LetNextKernelStart();
  }

  float amax[kOutputs] = {};
  Floats sums[kOutputs] = {};
#pragma unroll
  for (int o = 0; !kRepairs && o < kOutputs; ++o) scales[o] = FirstScale(args, o, scratch[0][o]);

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
        if constexpr (!kRepairs) {
          UpdateFiniteAmax(amax[o], values[o], INFINITY,
                           [&](float peak) { RecordOverflow(target.amax, __float_as_uint(peak)); });
        }
        bytes[o][r] = Encode(args.rule.e5m2, values[o], [&](int) { return scales[o]; });
        if (row >= source.rows || !inside) continue;
        if (target.rowwise) {
          *reinterpret_cast<uint2*>(target.rowwise + row * source.cols + col) = bytes[o][r];
        }
        if (!kRepairs && target.column_sum) {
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

  if constexpr (kHasGate<P> && !kRepairs) tile_sums[kOutputs].Write(prologue.sums, thread_col);
  uint32_t tile_amax[kOutputs];
#pragma unroll
  for (int o = 0; o < kOutputs; ++o) {
    if (!kRepairs && args.targets[o].column_sum) tile_sums[o].Write(sums[o], thread_col);
    // Its barrier also publishes the transposed tile and the sums.
    tile_amax[o] = BlockMax(__float_as_uint(amax[o]), scratch[1][o]);
  }
  if constexpr (kHasGate<P> && !kRepairs) {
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
    if (kRepairs) continue;
    if (target.column_sum) {
      tile_sums[o].Flush(target.partial_sums + row0 / kCastTile * source.cols, col0, source.cols);
    }
    if (threadIdx.x != 0) continue;
    RecordFinite(target, tile_amax[o]);
    if (tile == 0) *target.scale_inv = __frcp_rn(scales[o]);
  }
}

template <class P>
__global__ void __launch_bounds__(kThreads, P::kInputs == 1 ? 3 : 2)
    CastKernel(const __grid_constant__ CastArgs args) {
  float scales[P::kOutputs];
  CastTile<P, false>(args, blockIdx.x, scales);
}

// It nearly always returns at once, so its blocks are few, and each takes many tiles.
template <class P>
__global__ void __launch_bounds__(kThreads, 2)
    RepairKernel(const __grid_constant__ CastArgs args, unsigned tiles) {
  __shared__ uint32_t scratch[P::kOutputs][kWarps];
  float scales[P::kOutputs];
#pragma unroll
  for (int o = 0; o < P::kOutputs; ++o) scales[o] = FirstScale(args, o, scratch[o]);
  AwaitKernelBefore();
  bool wrong = false;
#pragma unroll
  for (int o = 0; o < P::kOutputs; ++o) {
    const float guess = scales[o];
    scales[o] = CheckedScale(args.rule, guess, __ldcg(args.targets[o].seen));
    wrong |= scales[o] != guess;
    if (blockIdx.x == 0 && threadIdx.x == 0) *args.targets[o].scale_inv = __frcp_rn(scales[o]);
  }
  for (unsigned tile = blockIdx.x; wrong && tile < tiles; tile += gridDim.x) {
    CastTile<P, true>(args, tile, scales);
    __syncthreads();
  }
}

}  // namespace

cudaError_t LaunchReset(const CastTarget* const (&targets)[3], cudaStream_t stream) {
  Targets all = {};
  for (int i = 0; i < 3; ++i) all.each[i] = targets[i] ? *targets[i] : CastTarget{};
  ResetKernel<<<1, 3, 0, stream>>>(all);
  return cudaGetLastError();
}

cudaError_t LaunchCast(const CastArgs& args, cudaStream_t stream) {
  const Source& source = args.source;
  const CastTarget &first = args.targets[0], &second = args.targets[1];
  const int64_t across = CeilDiv(source.cols, kCastTile), down = CeilDiv(source.rows, kCastTile);
  CastArgs only_values = args;
  only_values.source.factor_grad = nullptr;
  const bool starts = args.passes != Passes::kRepair;
  const bool measures = !args.measured && !(first.seen && first.stored_scale);
  const bool resets = !measures && (first.amax || first.seen);
  if (starts && resets) {
    if (const cudaError_t error = LaunchReset({&first, &second}, stream)) return error;
  }
  const cudaError_t error = WithPrologue(source, [&](auto tag) {
    using P = typename decltype(tag)::Type;
    if (starts && measures) {
      const int64_t slabs = (first.seen ? 1 : across) * CeilDiv(source.rows, kSlabRows);
      const int blocks =
          ResidentBlocks(MeasureKernel<P>, kThreads, std::min<int64_t>(slabs, kAmaxSlots));
      MeasureKernel<P><<<blocks, kThreads, 0, stream>>>(only_values);
    }
    // Each reads its source early, and so may overlap only the launches above.
    const unsigned tiles = across * down;
    if (starts && first.scale_inv) {
      LaunchEarly(measures || resets, CastKernel<P>, tiles, kThreads, stream, args);
    }
    if (first.seen && args.passes != Passes::kUntilRepair) {
      const int blocks = ResidentBlocks(RepairKernel<P>, kThreads, tiles);
      LaunchEarly(starts, RepairKernel<P>, blocks, kThreads, stream, only_values, tiles);
    }
    return cudaGetLastError();
  });
  if (error != cudaSuccess) return error;
  return LaunchColumnSums({first.partial_sums, first.column_sum},
                          {second.partial_sums, second.column_sum}, down, source.cols, stream);
}

}  // namespace te
