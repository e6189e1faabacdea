// The backward pass. It computes the weights again, a tile at a time, from the log-sum-exp.
//
// One kernel owns queries and adds up their gradient, and another does the same for keys and
// values. That repeats two of the matmuls, but no two blocks add to one place, so there are no
// atomics and the result is the same in every run. Where registers cannot hold the gradients of
// both keys and values, each gets a kernel.

#include "pipeline.cuh"

namespace te::attention {
namespace {

template <class P>
struct Backward {
  using T = typename P::T;
  static constexpr int kCount = P::kColumns / 2;

  // A number for each query: this thread's two rows, or if transposed, the tile's columns.
  struct ByQuery {
    float rows[2];
    const float* columns;

    __device__ float operator[](int i) const {
      if constexpr (!P::kTransposed) return rows[RowOf(i)];
      const float2 pair = *reinterpret_cast<const float2*>(columns + ThreadColumn(i / 4 * 2));
      return i % 2 ? pair.y : pair.x;
    }
  };

  // Turns a tile's dots into its weights, and the weights' gradient into that of the scaled dots.
  template <bool kCapped>
  __device__ __forceinline__ static void Differentiate(
      float (&weights)[kCount], float (&grads)[kCount], const ByQuery& log2_sum,
      const ByQuery& out_dot_grad, const AttentionArgs& args, const typename P::Walk& walk, int row,
      const Bits& visible) {
    const float inside = kCapped ? __fdividef(args.scale, args.soft_cap) : 1;
    const float outside = (kCapped ? args.soft_cap : args.scale) * kLog2E;
    const Bits kept = P::kGeneral ? walk.Kept(row) : Bits();
    const bool biased = P::kGeneral && args.bias.data;
    const bool trains_bias = P::kGeneral && !P::kTransposed && args.scores_grad.data;
    const auto biases = walk.Own(args.bias, row);
    const auto scores_grad = walk.Own(args.scores_grad, row);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float score = kCapped ? Tanh(weights[i] * inside) : weights[i];
      const float offset = biased ? fmaf(biases[i], kLog2E, -log2_sum[i]) : -log2_sum[i];
      const float weight = Exp2(fmaf(score, outside, offset));
      weights[i] = kept[i] ? weight : 0;
      if constexpr (P::kHasSecondDots) {
        const float grad = weight * ((kept[i] ? grads[i] : 0) - out_dot_grad[i]);
        if (trains_bias && visible[i]) scores_grad[i] = grad;
        grads[i] = kCapped ? grad * fmaf(-score, score, 1) : grad;
      }
    }
  }

  __device__ static void Run(const AttentionArgs& args, const TensorMaps& maps, Shared<P>& shared,
                             int group) {
    constexpr bool kWantsValues = P::kResults & kValueGrad;
    const Share<P> share(args);
    const int row = share.first_row + group * kGroupRows;
    const Turns turns(group);
    // The gradient of the queries or of the keys, and that of the values.
    float first_sum[P::kWidth / 2] = {}, second_sum[P::kValueWidth / 2] = {};
    ByQuery log2_sum, out_dot_grad;
    if constexpr (!P::kTransposed) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const int64_t at = share.Statistic(args, share.row_head, row + ThreadRow(r));
        log2_sum.rows[r] = args.log2_sum[at];
        out_dot_grad.rows[r] = args.out_dot_grad[at];
      }
    }

    shared.rows_ring.Await(0);
    uint32_t step = 0;
    for (int head = share.first_head; head < share.end_head; ++head) {
      for (typename P::Walk walk(args, share.batch, head, share.first_row); walk.Next(); ++step) {
        float weights[kCount], grads[kCount];
        const bool hides = walk.Hides(row);
        const Bits visible = hides ? walk.Visible(row) : Bits();
        const int stage = shared.first_ring.Await(step);
        shared.second_ring.Await(step);
        turns.Take();
        StartDots<T, P::kWidth>(weights, shared.Rows(group, 0), shared.first[stage]);
        if constexpr (P::kHasSecondDots) {
          StartDots<T, P::kValueWidth>(grads, shared.Rows(group, 1), shared.second[stage]);
        }
        turns.Pass();
        Finish<0>(weights);
        if constexpr (P::kHasSecondDots) Pin(grads);
        if constexpr (!kWantsValues) shared.second_ring.Free(step);

        log2_sum.columns = shared.log2_sum[stage];
        out_dot_grad.columns = shared.out_dot_grad[stage];
        if (args.soft_cap > 0) {
          Differentiate<true>(weights, grads, log2_sum, out_dot_grad, args, walk, row, visible);
        } else {
          Differentiate<false>(weights, grads, log2_sum, out_dot_grad, args, walk, row, visible);
        }
        if (hides) {
#pragma unroll
          for (int i = 0; i < kCount; ++i) {
            if (!visible[i]) weights[i] = grads[i] = 0;
          }
        }

        uint32_t packed_weights[kCount / 2], packed_grads[kCount / 2];
        if constexpr (kWantsValues) Pack<T>(weights, packed_weights);
        if constexpr (P::kHasSecondDots) Pack<T>(grads, packed_grads);
        turns.Take();
        if constexpr (kWantsValues) {
          StartWeightedSum<T>(second_sum, packed_weights, shared.second[stage]);
        }
        if constexpr (P::kHasSecondDots) {
          StartWeightedSum<T>(first_sum, packed_grads, shared.first[stage]);
        }
        turns.Pass();
        if constexpr (P::kHasSecondDots) Finish<0>(first_sum, packed_grads);
        if constexpr (kWantsValues) Finish<0>(second_sum, packed_weights);
        shared.first_ring.Free(step);
        if constexpr (kWantsValues) shared.second_ring.Free(step);
      }
    }

    if constexpr (P::kHasSecondDots) {
      Store(first_sum, {args.scale, args.scale}, maps.results[0], shared.Rows(group, 0), share,
            group);
    }
    if constexpr (kWantsValues) {
      Store(second_sum, {1, 1}, maps.results[1], shared.Rows(group, P::kHasSecondDots), share,
            group);
    }
  }
};

template <class V>
cudaError_t LaunchAll(const AttentionArgs& args, cudaStream_t stream) {
  // As many columns as shared memory and the registers hold.
  constexpr int kColumns = V::kWidth > (V::kGeneral ? 64 : 192) ? 32 : 64;
  constexpr int kKeyColumns = V::kWidth == 64 && !V::kGeneral ? 128 : kColumns;
  cudaError_t error = Launch<Plan<V, kQueryGrad, kKeyColumns>, Backward>(args, stream);
  if constexpr (V::kWidth <= 128) {
    if (!error) error = Launch<Plan<V, kKeyGrad | kValueGrad, kColumns>, Backward>(args, stream);
  } else {
    if (!error) error = Launch<Plan<V, kKeyGrad, kColumns>, Backward>(args, stream);
    if (!error) error = Launch<Plan<V, kValueGrad, 64>, Backward>(args, stream);
  }
  return error;
}

}  // namespace
}  // namespace te::attention

cudaError_t te::LaunchAttentionBackward(const AttentionArgs& args, cudaStream_t stream) {
  if (float* grads = args.scores_grad.data) {
    const size_t rows = size_t(args.batch) * args.heads * args.padded_queries;
    const size_t bytes = rows * args.padded_keys * sizeof(float);
    if (const cudaError_t error = cudaMemsetAsync(grads, 0, bytes, stream)) return error;
  }
  return attention::WithVariant(
      args, [&](auto variant) { return attention::LaunchAll<decltype(variant)>(args, stream); });
}
