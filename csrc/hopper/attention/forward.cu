// The forward pass: the output, and each row's log-sum-exp.
//
// A row's softmax is built up a tile at a time, relative to the largest score so far. While the
// tensor cores multiply one tile's weights by its values, the threads take the next one's softmax.

#include "pipeline.cuh"

namespace te::attention {
namespace {

template <class P>
struct RunningSoftmax {
  float peak[2] = {-INFINITY, -INFINITY};
  float total[2] = {0, 0};  // Of this thread's columns only.
  float correction[2];      // For what was added up under the previous peak.

  // Turns a tile's dots into weights that are still to be divided by the total.
  __device__ __forceinline__ void Add(float (&scores)[P::kColumns / 2], const AttentionArgs& args,
                                      const typename P::Walk& walk, int row) {
    constexpr int kCount = P::kColumns / 2;
    // A positive factor keeps the scores' order, so it can wait for the multiply-add before Exp2.
    float factor = 1;
    if (args.soft_cap > 0) {
      const float inside = __fdividef(args.scale, args.soft_cap), outside = args.soft_cap * kLog2E;
#pragma unroll
      for (int i = 0; i < kCount; ++i) scores[i] = Tanh(scores[i] * inside) * outside;
    } else if (!P::kGeneral && args.scale > 0) {
      factor = args.scale * kLog2E;
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) scores[i] *= args.scale * kLog2E;
    }
    if (P::kGeneral && args.bias.data) {
      const auto bias = walk.Own(args.bias, row);
#pragma unroll
      for (int i = 0; i < kCount; ++i) scores[i] += bias[i] * kLog2E;
    }
    if (walk.Hides(row)) {
      const Bits visible = walk.Visible(row);
#pragma unroll
      for (int i = 0; i < kCount; ++i) scores[i] = visible[i] ? scores[i] : -INFINITY;
    }

    float shift[2] = {-INFINITY, -INFINITY};
#pragma unroll
    for (int i = 0; i < kCount; ++i) shift[RowOf(i)] = fmaxf(shift[RowOf(i)], scores[i]);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float largest = fmaxf(shift[r], __shfl_xor_sync(kAllLanes, shift[r], 1));
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 2));
      largest = fmaxf(largest * factor, peak[r]);
      shift[r] = largest == -INFINITY ? 0 : largest;
      correction[r] = Exp2(peak[r] - shift[r]);
      total[r] *= correction[r];
      peak[r] = largest;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = Exp2(fmaf(scores[i], factor, -shift[RowOf(i)]));
      total[RowOf(i)] += scores[i];
    }
    if constexpr (P::kGeneral) {
      const Bits kept = walk.Kept(row);
#pragma unroll
      for (int i = 0; i < kCount; ++i) scores[i] = kept[i] ? scores[i] : 0;
    }
  }
};

template <class P>
struct Forward {
  __device__ static void Run(const AttentionArgs& args, const TensorMaps& maps, Shared<P>& shared,
                             int group) {
    using T = typename P::T;
    const Share<P> share(args);
    const int row = share.first_row + group * kGroupRows;
    uint8_t* queries = shared.Rows(group, 0);
    typename P::Walk walk(args, share.batch, share.row_head, share.first_row);
    const Turns turns(group);
    RunningSoftmax<P> softmax;
    float out[P::kUsedValueWidth / 2] = {};

    const bool sees_any = walk.Next();
    shared.rows_ring.Await(0);
    if (sees_any) {
      float scores[P::kColumns / 2];
      uint32_t weights[P::kColumns / 4], step = 0;
      StartDots<T, P::kUsedWidth>(scores, queries, shared.first[shared.first_ring.Await(0)]);
      Finish<0>(scores);
      shared.first_ring.Free(0);
      softmax.Add(scores, args, walk, row);
      Pack<T>(scores, weights);
      for (; walk.Next(); ++step) {
        const uint8_t* keys = shared.first[shared.first_ring.Await(step + 1)];
        turns.Take();
        StartDots<T, P::kUsedWidth>(scores, queries, keys);
        StartWeightedSum<T>(out, weights, shared.second[shared.second_ring.Await(step)]);
        turns.Pass();
        Finish<1>(scores);
        shared.first_ring.Free(step + 1);
        softmax.Add(scores, args, walk, row);
        Pin(softmax.total);
        Finish<0>(out, weights);
        shared.second_ring.Free(step);
        Pack<T>(scores, weights);
#pragma unroll
        for (int i = 0; i < P::kUsedValueWidth / 2; ++i) out[i] *= softmax.correction[RowOf(i)];
      }
      StartWeightedSum<T>(out, weights, shared.second[shared.second_ring.Await(step)]);
      Finish<0>(out, weights);
    }

    float factors[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float total = softmax.total[r] + __shfl_xor_sync(kAllLanes, softmax.total[r], 1);
      total += __shfl_xor_sync(kAllLanes, total, 2);
      factors[r] = total == 0 ? 0 : __fdividef(1, total);
      if (threadIdx.x % 4 == 0) {
        args.log2_sum[share.Statistic(args, share.row_head, row + ThreadRow(r))] =
            softmax.peak[r] + __log2f(total);
      }
    }
    Store(out, factors, maps.results[1], queries, share, group);
  }
};

}  // namespace
}  // namespace te::attention

cudaError_t te::LaunchAttentionForward(const AttentionArgs& args, cudaStream_t stream) {
  using namespace attention;
  return WithVariant(args, [&](auto variant) {
    using V = decltype(variant);
    constexpr int kColumns = V::kGeneral || V::kValueWidth > 128 ? 64 : 128;
    return WithTrimmed<V>(args, [&](auto trimmed) {
      return Launch<Plan<decltype(trimmed), kOut, kColumns>, Forward>(args, stream);
    });
  });
}
