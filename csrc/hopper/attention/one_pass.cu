// The backward pass in one walk over the scores, which is faster than backward.cu's two.
//
// A block owns 128 keys, and adds its part of each query's gradient to a float32 total with
// atomics. So the last bits differ from run to run. That part sums over the keys of both warp
// groups, which meet in shared memory. It is computed a step late, when the groups' turns have
// already ordered their writes, so neither waits for the other.

#include <cute/arch/copy_sm90.hpp>

#include "pipeline.cuh"

namespace te::attention {
namespace {

// A total is stored in strips of 64 tokens by 8 columns, as a warp group's registers have them.
constexpr int kStripWidth = 8, kStripFloats = kGroupRows * kStripWidth;
// A warp group computes a chunk of the queries' gradient at a time: 64 tokens by one panel.
constexpr int kChunkFloats = kGroupRows * kPanelWidth, kChunkCount = kChunkFloats / 128;

// Where a run of 64 tokens starts. The strips of one head are [tokens / 64][width / 8].
__device__ int64_t RunOf(int head, int padded_tokens, int token, int width) {
  return (int64_t{head} * padded_tokens + token) * width;
}

// Adds the first `columns` of a result. The others are padding.
template <int kCount>
__device__ __forceinline__ void AddTo(float* strips, const float (&sum)[kCount], int columns) {
  float4* to = reinterpret_cast<float4*>(strips) + threadIdx.x % 128;
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    if (i / 4 * kStripWidth >= columns) break;
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to + i / 4 * 128),
                 "f"(sum[i]), "f"(sum[i + 1]), "f"(sum[i + 2]), "f"(sum[i + 3]));
  }
}

template <class P>
struct OnePass {
  using T = typename P::T;
  static constexpr int kCount = P::kColumns / 2, kPanelBytes = kAttentionTile * kPanelRowBytes;
  // A tile of the queries' gradient is two chunks, one for each warp group.
  static constexpr bool kSplitsQueries = P::kColumns == 2 * kGroupRows;
  static_assert(P::kColumns * P::kWidth == 2 * kChunkFloats);

  __device__ static float OfQuery(const float* columns, int i) {
    const float2 pair = *reinterpret_cast<const float2*>(columns + ThreadColumn(i / 4 * 2));
    return i % 2 ? pair.y : pair.x;
  }

  __device__ __forceinline__ static void Publish(const uint32_t (&grads)[kCount / 2],
                                                 uint8_t* panels, int group) {
    const int lane = threadIdx.x % 32, line = lane % 16;
    uint8_t* row =
        panels + (group * kGroupRows + threadIdx.x % 128 / 32 * 16 + line) * kPanelRowBytes;
#pragma unroll
    for (int i = 0; i < kCount / 8; ++i) {
      uint8_t* to = row + i / 4 * kPanelBytes + (2 * (i % 4) + lane / 16 ^ line % 8) * 16;
      cute::SM90_U32x4_STSM_N::copy(grads[4 * i], grads[4 * i + 1], grads[4 * i + 2],
                                    grads[4 * i + 3], *reinterpret_cast<cute::uint128_t*>(to));
    }
    cute::tma_store_fence();
  }

  // Starts this warp group's chunk of the scores' gradient times the keys.
  __device__ __forceinline__ static void StartQueryGrad(float (&chunk)[kChunkCount],
                                                        Shared<P>& shared, uint32_t step,
                                                        int group) {
    using cute::SM90::GMMA::Major;
    using Shape = cute::Shape<cute::_64, cute::_64, cute::_16>;
    using Op =
        decltype(cute::SM90::GMMA::ss_op_selector<T, T, float, Shape, Major::MN, Major::MN>());
    const uint64_t left =
        Describe(shared.score_grads[step % 2] + kSplitsQueries * group * kPanelBytes, kPanelBytes);
    const uint64_t right = Describe(
        shared.rows[0] + !kSplitsQueries * group * kGroupRows * kPanelRowBytes, kPanelBytes);
    Pin(chunk);
    cute::warpgroup_arrive();
#pragma unroll
    for (int k = 0; k < kAttentionTile; k += 16) {
      const int key = k / kGroupRows * sizeof(shared.rows[0]) + k % kGroupRows * kPanelRowBytes;
      Issue<Op>(chunk, std::make_index_sequence<kChunkCount>(), k > 0,
                left + k * kPanelRowBytes / 16, right + key / 16);
    }
    cute::warpgroup_commit_batch();
  }

  __device__ static void Run(const AttentionArgs& args, const TensorMaps& maps, Shared<P>& shared,
                             int group) {
    const Share<P> share(args);
    const int row = share.first_row + group * kGroupRows;
    const float to_exponent = args.scale * kLog2E;
    const Turns turns(group);
    const int first_query = kSplitsQueries * group * kGroupRows;
    const int first_column = !kSplitsQueries * group * kPanelWidth;
    float key_sum[P::kUsedWidth / 2] = {}, value_sum[P::kUsedWidth / 2] = {};
    float* owed = nullptr;  // The chunk of the queries' total that the step before adds to.

    shared.rows_ring.Await(0);
    uint32_t step = 0;
    for (int head = share.first_head; head < share.end_head; ++head) {
      for (typename P::Walk walk(args, share.batch, head, share.first_row); walk.Next(); ++step) {
        float weights[kCount], grads[kCount], chunk[kChunkCount];
        const int stage = shared.first_ring.Await(step);
        shared.second_ring.Await(step);
        turns.Take();
        StartDots<T, P::kUsedWidth>(weights, shared.Rows(group, 0), shared.first[stage]);
        StartDots<T, P::kUsedWidth>(grads, shared.Rows(group, 1), shared.second[stage]);
        turns.Pass();
        Finish<1>(weights);
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          weights[i] = Exp2(fmaf(weights[i], to_exponent, -OfQuery(shared.log2_sum[stage], i)));
        }
        Finish<0>(grads);
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          grads[i] = weights[i] * (grads[i] - OfQuery(shared.out_dot_grad[stage], i));
        }
        uint32_t packed_weights[kCount / 2], packed_grads[kCount / 2];
        Pack<T>(weights, packed_weights);
        Pack<T>(grads, packed_grads);
        // The keys that pad the last tile would reach the queries' gradient too.
        if (walk.Hides(row) || row + kGroupRows > args.keys) {
          Bits visible = walk.Visible(row);
          for (int r : {0, 1}) visible.rows[r] *= row + ThreadRow(r) < args.keys;
#pragma unroll
          for (int i = 0; i < kCount / 2; ++i) {
            const uint32_t kept = visible[2 * i] * 0xffffu | visible[2 * i + 1] * 0xffff0000u;
            packed_weights[i] &= kept;
            packed_grads[i] &= kept;
          }
        }

        turns.Take();
        StartQueryGrad(chunk, shared, step - 1, group);
        StartWeightedSum<T>(value_sum, packed_weights, shared.second[stage]);
        StartWeightedSum<T>(key_sum, packed_grads, shared.first[stage]);
        turns.Pass();
        Publish(packed_grads, shared.score_grads[step % 2], group);
        Finish<2>(chunk);
        if (owed) AddTo(owed, chunk, args.width - first_column);
        owed = args.totals.query + first_column * kGroupRows +
               RunOf(share.batch * args.heads + head, args.padded_queries,
                     walk.column() + first_query, args.width);
        Finish<0>(key_sum, value_sum, packed_grads, packed_weights);
        shared.first_ring.Free(step);
        shared.second_ring.Free(step);
      }
    }

    float chunk[kChunkCount];
    turns.Take();
    turns.Pass();
    turns.Take();
    StartQueryGrad(chunk, shared, step - 1, group);
    turns.Pass();
    Finish<0>(chunk);
    if (owed) AddTo(owed, chunk, args.width - first_column);
    if (args.totals.key) {
      const int head = share.batch * args.kv_heads + share.row_head;
      const auto add = [&](float* total, const auto& sum, int width) {
        AddTo(total + RunOf(head, args.padded_keys, row, width), sum, width);
      };
      add(args.totals.key, key_sum, args.width);
      add(args.totals.value, value_sum, args.value_width);
      return;
    }
    // The keys' place is the buffer, so the other group must have finished with them.
    cutlass::arch::NamedBarrier::sync(2 * 128, 2 * kGroups);
    Store(key_sum, {args.scale, args.scale}, maps.results[0], shared.Rows(group, 0), share, group);
    Store(value_sum, {1, 1}, maps.results[1], shared.Rows(group, 1), share, group);
  }
};

struct Total {
  const float* strips;
  void* to;  // [batch, tokens, heads, width], or one of the parts of a joined array
  int tokens, padded_tokens, heads, width;
  float factor;
};

// A block rounds up to one chunk, and a thread 8 columns of two rows.
template <class T>
__global__ void __launch_bounds__(256) RoundAttentionKernel(const Total total, int parts) {
  const int panels = (total.width + kPanelWidth - 1) / kPanelWidth, quad = threadIdx.x / 8;
  const int runs = total.padded_tokens / kGroupRows;
  const int run = blockIdx.x / panels % runs, head = blockIdx.x / panels / runs;
  const int column = blockIdx.x % panels * kPanelWidth + threadIdx.x % 8 * kStripWidth;
  if (column >= total.width) return;
  const float* strip = total.strips + column / kStripWidth * kStripFloats +
                       RunOf(head, total.padded_tokens, run * kGroupRows, total.width);
  const auto* from = reinterpret_cast<const float4*>(strip) + 4 * quad;
  uint32_t rows[2][4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float4 sums = __ldg(from + i);
    rows[0][i] = Packed<T>(sums.x * total.factor, sums.y * total.factor);
    rows[1][i] = Packed<T>(sums.z * total.factor, sums.w * total.factor);
  }
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int token = run * kGroupRows + quad / 8 * 16 + quad % 8 + 8 * r;
    if (token >= total.tokens) continue;
    const int64_t place = (int64_t{head / total.heads} * total.tokens + token) * parts;
    T* to = static_cast<T*>(total.to) + (place * total.heads + head % total.heads) * total.width;
    *reinterpret_cast<uint4*>(to + column) = {rows[r][0], rows[r][1], rows[r][2], rows[r][3]};
  }
}

template <class V>
cudaError_t LaunchOnePass(const AttentionArgs& args, cudaStream_t stream) {
  using P = Plan<V, kAllGrads, 2 * kChunkFloats / V::kWidth>;
  const auto [query, key, value] = args.totals;
  const Total totals[] = {
      {query, args.query_grad, args.queries, args.padded_queries, args.heads, args.width,
       args.scale},
      {key, args.key_grad, args.keys, args.padded_keys, args.kv_heads, args.width, args.scale},
      {value, args.value_grad, args.keys, args.padded_keys, args.kv_heads, args.value_width, 1},
  };
  const auto rows_of = [&](const Total& total) {
    return size_t(args.batch) * total.heads * total.padded_tokens;
  };
  for (const Total& total : totals) {
    if (!total.strips) continue;
    const size_t bytes = rows_of(total) * total.width * sizeof(float);
    if (const cudaError_t error =
            cudaMemsetAsync(const_cast<float*>(total.strips), 0, bytes, stream)) {
      return error;
    }
  }
  if (const cudaError_t error = Launch<P, OnePass>(args, stream)) return error;
  for (const Total& total : totals) {
    if (!total.strips) continue;
    const size_t blocks = rows_of(total) / kGroupRows * cute::ceil_div(total.width, kPanelWidth);
    RoundAttentionKernel<typename V::T><<<blocks, 256, 0, stream>>>(total, args.parts);
  }
  return cudaGetLastError();
}

}  // namespace
}  // namespace te::attention

cudaError_t te::LaunchAttentionInOnePass(const AttentionArgs& args, cudaStream_t stream) {
  using namespace attention;
  const auto with_element = [&](auto element) {
    using T = decltype(element);
    const auto launch = [&](auto variant) {
      return LaunchOnePass<decltype(variant)>(args, stream);
    };
    if (cute::max(args.width, args.value_width) <= 64) return launch(Variant<T, 64, 64, false>());
    return WithTrimmed<Variant<T, 128, 128, false>>(args, launch);
  };
  return args.float16 ? with_element(cute::half_t()) : with_element(cute::bfloat16_t());
}
