// What every attention kernel shares: one warp copies tiles in, and two warp groups compute.
//
// There are two pairs of operands. The first are the queries and keys, whose dots are the scores.
// The second are the output's gradient and the values, whose dots are the weights' gradient. Of
// each pair, the rows' operand is loaded once, and the columns' streams through a ring of tiles.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/copy_sm90_tma.hpp>

#include "../ring.cuh"
#include "../tensor_map.h"
#include "visibility.cuh"

namespace te::attention {

constexpr int kGroups = kAttentionTile / kGroupRows;
constexpr int kThreads = (kGroups + 1) * 128;
constexpr int kMaxSharedBytes = 227 * 1024;

// What a kernel writes. The keys' and values' gradients walk the transposed scores.
enum Results { kOut = 1, kQueryGrad = 2, kKeyGrad = 4, kValueGrad = 8, kAllGrads = 14 };

// What the kernels are compiled for. A narrower head is padded with zeros as it is loaded.
// Only the general ones take a bias or dropout, which would cost the others registers.
template <class Element, int kHeadWidth, int kHeadValueWidth, bool kIsGeneral>
struct Variant {
  using T = Element;
  static constexpr int kWidth = kHeadWidth, kValueWidth = kHeadValueWidth;
  static constexpr bool kGeneral = kIsGeneral;
  // The columns that are multiplied.
  static constexpr int kUsedWidth = kWidth, kUsedValueWidth = kValueWidth;
};

// A variant that leaves some of its padding out of the matmuls.
template <class V, int kUsed>
struct Trimmed : V {
  static constexpr int kUsedWidth = kUsed, kUsedValueWidth = kUsed;
};

template <class V, int kWanted, int kTileColumns>
struct Plan : V {
  static constexpr int kResults = kWanted, kColumns = kTileColumns;
  static constexpr int kWidth = V::kWidth, kValueWidth = V::kValueWidth;
  static constexpr bool kTransposed = kResults & (kKeyGrad | kValueGrad);
  static constexpr bool kHasSecondDots = kResults & (kQueryGrad | kKeyGrad);
  static constexpr bool kOnePass = kResults == kAllGrads;
  using Walk = TileWalk<kColumns, kTransposed>;

  static constexpr int kRowBytes = kAttentionTile * (kWidth + kHasSecondDots * kValueWidth) * 2;
  static constexpr int kStageBytes = kColumns * (kWidth + kValueWidth) * 2;
  static constexpr int kStages = cute::min((224 * 1024 - kRowBytes) / kStageBytes, 3);
  static_assert(kStages >= 2);
};

// The copy engine's descriptions of the first and second operands, and of the results.
struct TensorMaps {
  CUtensorMap rows[2], columns[2], results[2];
};

// Tiles on their way from the loading warp to the warp groups.
// One lane frees a tile for its warp, unless the lanes read the tile themselves.
template <int kStages, bool kEveryLaneFrees = false>
struct TileRing : Ring<kStages> {
  __device__ void Init() { Ring<kStages>::Init(1, kGroups * (kEveryLaneFrees ? 128 : 4)); }
  __device__ uint64_t* Claim(uint32_t step, int bytes) {
    return this->Expect(Ring<kStages>::Claim(step), bytes);
  }
  __device__ void Free(uint32_t step) {
    __syncwarp();
    if (kEveryLaneFrees || threadIdx.x % 32 == 0) this->freed[step % kStages].arrive();
  }
};

template <class P>
struct alignas(1024) Shared {
  // A warp group's first operand, then its second.
  uint8_t rows[kGroups][P::kRowBytes / kGroups];
  uint8_t first[P::kStages][P::kColumns * P::kWidth * 2];
  uint8_t second[P::kStages][P::kColumns * P::kValueWidth * 2];
  uint8_t score_grads[2][P::kOnePass ? kAttentionTile * P::kColumns * 2 : 8];
  // Where columns are queries, these come with the first operand.
  float log2_sum[P::kStages][P::kTransposed ? P::kColumns : 4];
  float out_dot_grad[P::kStages][P::kTransposed ? P::kColumns : 4];
  TileRing<1> rows_ring;
  TileRing<P::kStages, P::kTransposed> first_ring;
  TileRing<P::kStages> second_ring;

  __device__ uint8_t* Rows(int group, int operand) {
    return rows[group] + operand * kGroupRows * P::kWidth * 2;
  }
};

// A block's share of the scores. Where rows are keys, it serves every query head of their group.
template <class P>
struct Share {
  int batch, row_head, column_head, first_head, end_head, first_row;

  // Under a causal mask, the blocks with the most work start first.
  __device__ explicit Share(const AttentionArgs& args) {
    const int group = args.heads / args.kv_heads;
    if constexpr (P::kOnePass) {
      const int together = args.sets_together, tiles = args.padded_keys / kAttentionTile;
      const int set = blockIdx.x / (together * tiles) * together + blockIdx.x % together;
      batch = set * args.heads_per_block / args.heads;
      first_head = set * args.heads_per_block % args.heads;
      end_head = first_head + args.heads_per_block;
      row_head = column_head = first_head / group;
      first_row = blockIdx.x / together % tiles * kAttentionTile;
      return;
    }
    const int heads = P::kTransposed ? args.kv_heads : args.heads;
    const int tiles = (P::kTransposed ? args.padded_keys : args.padded_queries) / kAttentionTile;
    const int tile = blockIdx.x / heads % tiles;
    row_head = blockIdx.x % heads;
    batch = blockIdx.x / heads / tiles;
    first_head = P::kTransposed ? row_head * group : row_head;
    end_head = first_head + (P::kTransposed ? group : 1);
    column_head = row_head / group;
    first_row =
        P::kTransposed ? tile * kAttentionTile : args.padded_queries - (tile + 1) * kAttentionTile;
  }

  __device__ int64_t Statistic(const AttentionArgs& args, int head, int query) const {
    return (int64_t(batch) * args.heads + head) * args.padded_queries + query;
  }
};

template <int kWidth, int kTokens>
__device__ void Load(const CUtensorMap& map, uint64_t* barrier, uint8_t* to, int batch, int token,
                     int head) {
#pragma unroll
  for (int at = 0; at < kWidth; at += kPanelWidth) {
    cute::SM90_TMA_LOAD_4D::copy(&map, barrier, uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL),
                                 to + at * kTokens * 2, at, head, token, batch);
  }
}

template <class P>
__device__ void LoadTiles(const AttentionArgs& args, const TensorMaps& maps, Shared<P>& shared) {
  const Share<P> share(args);
  const bool leads = threadIdx.x == 0;
  if (leads) {
    uint64_t* barrier = shared.rows_ring.Claim(0, P::kRowBytes);
    for (int group = 0; group < kGroups; ++group) {
      const int row = share.first_row + group * kGroupRows;
      Load<P::kWidth, kGroupRows>(maps.rows[0], barrier, shared.Rows(group, 0), share.batch, row,
                                  share.row_head);
      if constexpr (P::kHasSecondDots) {
        Load<P::kValueWidth, kGroupRows>(maps.rows[1], barrier, shared.Rows(group, 1), share.batch,
                                         row, share.row_head);
      }
    }
  }
  constexpr int kStatisticBytes = P::kTransposed * P::kColumns * 4;
  uint32_t step = 0;
  for (int head = share.first_head; head < share.end_head; ++head) {
    const int column_head = P::kTransposed ? head : share.column_head;
    for (typename P::Walk walk(args, share.batch, head, share.first_row); walk.Next(); ++step) {
      if (leads) {
        const int stage = step % P::kStages, column = walk.column();
        uint64_t* barrier =
            shared.first_ring.Claim(step, sizeof(shared.first[0]) + 2 * kStatisticBytes);
        Load<P::kWidth, P::kColumns>(maps.columns[0], barrier, shared.first[stage], share.batch,
                                     column, column_head);
        if constexpr (P::kTransposed) {
          const int64_t at = share.Statistic(args, head, column);
          using Copy = cute::SM90_BULK_COPY_G2S;
          Copy::copy(args.log2_sum + at, barrier, shared.log2_sum[stage], kStatisticBytes);
          Copy::copy(args.out_dot_grad + at, barrier, shared.out_dot_grad[stage], kStatisticBytes);
        }
        barrier = shared.second_ring.Claim(step, sizeof(shared.second[0]));
        Load<P::kValueWidth, P::kColumns>(maps.columns[1], barrier, shared.second[stage],
                                          share.batch, column, column_head);
      }
      __syncwarp();
    }
  }
}

__device__ inline void SyncGroup(int group) { cutlass::arch::NamedBarrier::sync(128, group); }

// The warp groups start their matmuls in turn, so that one's softmax runs under the other's
// matmuls.
struct Turns {
  int group;

  __device__ explicit Turns(int group) : group(group) {
    if (group == 1) Pass();
  }
  __device__ void Take() const { cutlass::arch::NamedBarrier::sync(256, kGroups + group); }
  __device__ void Pass() const { cutlass::arch::NamedBarrier::arrive(256, kGroups + 1 - group); }
};

// Writes a warp group's result, with a factor for each row, by way of `buffer` in shared memory.
template <class P, int kCount>
__device__ void Store(const float (&result)[kCount], const float (&factors)[2],
                      const CUtensorMap& map, uint8_t* buffer, const Share<P>& share, int group) {
  constexpr int kPanelBytes = kGroupRows * kPanelRowBytes;
  SyncGroup(group);
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    const int row = ThreadRow(RowOf(i)), chunk = i / 4 % 8 ^ row % 8;
    uint8_t* to = buffer + i / 32 * kPanelBytes + row * kPanelRowBytes + chunk * 16;
    const float factor = factors[RowOf(i)];
    reinterpret_cast<uint32_t*>(to)[threadIdx.x % 4] =
        Packed<typename P::T>(result[i] * factor, result[i + 1] * factor);
  }
  cute::tma_store_fence();
  SyncGroup(group);
  if (threadIdx.x % 128 == 0) {
    for (int panel = 0; panel * kPanelWidth < 2 * kCount; ++panel) {
      cute::SM90_TMA_STORE_4D::copy(&map, buffer + panel * kPanelBytes, panel * kPanelWidth,
                                    share.row_head, share.first_row + group * kGroupRows,
                                    share.batch);
    }
    cute::tma_store_arrive();
    cute::tma_store_wait<0>();
  }
}

// Compute<P>::Run(args, maps, shared, group) is what a warp group does.
template <class P, template <class> class Compute>
__global__ void __launch_bounds__(kThreads, 1)
    AttentionKernel(const __grid_constant__ AttentionArgs args,
                    const __grid_constant__ TensorMaps maps) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared<P>*>(memory);
  if (args.bias_matters && *args.bias_matters != (args.bias.data != nullptr)) return;
  if (threadIdx.x == 0) {
    shared.rows_ring.Init();
    shared.first_ring.Init();
    shared.second_ring.Init();
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  // The shuffle tells the compiler that a warp's lanes agree.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  if (warp < 4) {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp == 0) LoadTiles(args, maps, shared);
  } else {
    cutlass::arch::warpgroup_reg_alloc<232>();
    Compute<P>::Run(args, maps, shared, warp / 4 - 1);
  }
}

// A [batch, tokens, heads, width] array, or one of the `parts` that share each token's row.
struct Tensor {
  const void* data;
  int tokens, heads, width, parts;
};

inline cudaError_t DescribeTensor(CUtensorMap& map, const Tensor& x, int batch, int tile_tokens) {
  const uint64_t width = x.width, heads = x.heads, tokens = x.tokens;
  const uint64_t row_bytes = 2 * width * heads * x.parts;
  return EncodeTensorMap(
      map, CU_TENSOR_MAP_DATA_TYPE_UINT16, x.data, {width, heads, tokens, uint64_t(batch)},
      {2 * width, row_bytes, row_bytes * tokens}, {kPanelWidth, 1, uint32_t(tile_tokens), 1});
}

template <class P, template <class> class Compute>
cudaError_t Launch(const AttentionArgs& args, cudaStream_t stream) {
  static_assert(sizeof(Shared<P>) <= kMaxSharedBytes);
  const auto kernel = AttentionKernel<P, Compute>;
  if (const cudaError_t error = cudaFuncSetAttribute(
          kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared<P>))) {
    return error;
  }
  const Tensor by_query[] = {{args.query, args.queries, args.heads, args.width, args.parts},
                             {args.out_grad, args.queries, args.heads, args.value_width, 1}};
  const Tensor by_key[] = {{args.key, args.keys, args.kv_heads, args.width, args.parts},
                           {args.value, args.keys, args.kv_heads, args.value_width, args.parts}};
  const Tensor* rows = P::kTransposed ? by_key : by_query;
  const Tensor* columns = P::kTransposed ? by_query : by_key;
  Tensor results[] = {rows[0], rows[1]};
  results[0].data = P::kTransposed ? args.key_grad : args.query_grad;
  results[1].data = P::kTransposed ? args.value_grad : args.out;

  TensorMaps maps = {};
  cudaError_t error = cudaSuccess;
  const auto describe = [&](CUtensorMap& map, const Tensor& x, int tile_tokens) {
    if (x.data && !error) error = DescribeTensor(map, x, args.batch, tile_tokens);
  };
  for (int i = 0; i < 2; ++i) {
    describe(maps.rows[i], rows[i], kGroupRows);
    describe(maps.columns[i], columns[i], P::kColumns);
    describe(maps.results[i], results[i], kGroupRows);
  }
  if (error) return error;

  const int tiles = (P::kTransposed ? args.padded_keys : args.padded_queries) / kAttentionTile;
  const int sets = P::kOnePass ? args.heads / args.heads_per_block : rows[0].heads;
  kernel<<<args.batch * tiles * sets, kThreads, sizeof(Shared<P>), stream>>>(args, maps);
  return cudaGetLastError();
}

template <class T, bool kGeneral, class Launcher>
cudaError_t WithWidths(const AttentionArgs& args, Launcher launch) {
  const int widest = cute::max(args.width, args.value_width);
  if (widest <= 64) return launch(Variant<T, 64, 64, kGeneral>());
  if (widest <= 128) return launch(Variant<T, 128, 128, kGeneral>());
  if constexpr (!kGeneral) {
    if (widest <= 192 && args.value_width <= 128) return launch(Variant<T, 192, 128, false>());
  }
  return launch(Variant<T, 256, 256, kGeneral>());
}

// Heads of 72, 80 and 96 are common, and lie far from a whole number of panels.
template <class V, class Launcher>
cudaError_t WithTrimmed(const AttentionArgs& args, Launcher launch) {
  if constexpr (V::kWidth == 128 && !V::kGeneral) {
    const int widest = cute::max(args.width, args.value_width);
    if (widest <= 80) return launch(Trimmed<V, 80>());
    if (widest <= 96) return launch(Trimmed<V, 96>());
  }
  return launch(V());
}

// Calls `launch` with the narrowest variant that takes the call.
template <class Launcher>
cudaError_t WithVariant(const AttentionArgs& args, Launcher launch) {
  const auto with_element = [&](auto element) {
    using T = decltype(element);
    return args.bias.data || args.kept.data ? WithWidths<T, true>(args, launch)
                                            : WithWidths<T, false>(args, launch);
  };
  return args.float16 ? with_element(cute::half_t()) : with_element(cute::bfloat16_t());
}

}  // namespace te::attention
