// The grouped GEMM's matmuls, for one warp group and its 64 rows of a tile.
#pragma once

#include "../rescale.cuh"
#include "schedule.cuh"

namespace te::grouped {

using Sums = float[kTileColumns / 2];

template <class P>
class Multiplier {
 public:
  __device__ Multiplier(const GroupedGemmArgs& args, Shared<P>& shared, int group)
      : args_(args), shared_(shared), group_(group) {}

  // Returns the factor that the sums still lack. There is at least one block.
  __device__ __forceinline__ float Run(Sums& sums, int blocks) {
    float scale = __ldg(args_.scales);
    if constexpr (P::kPromotes) {
#pragma unroll
      for (float& sum : sums) sum = 0.f;
      for (int product = 0; product < args_.products; ++product) {
        Promote(sums, blocks, __ldg(args_.scales + product));
      }
      return 1.f;
    } else {
      static_assert(kMaxProducts == 2);
      AddInPlace(sums, blocks, false);
      if (args_.products == 1) return scale;
      scale = Rescale(scale, __ldg(args_.scales + 1), sums);
      AddInPlace(sums, blocks, true);
      return scale;
    }
  }

  // For a warp group with no rows. The others still need the stages freed.
  __device__ void Skip(int blocks) {
    for (int block = 0; block < blocks * args_.products; ++block) {
      shared_.ring.Free(shared_.ring.Await(step_++));
    }
  }

 private:
  // Starts result = lhs . rhs over one block of the depth, for the columns from `slab` on.
  template <int kCount>
  __device__ __forceinline__ void Start(float (&result)[kCount], int stage, int slab,
                                        bool add) const {
    using cute::SM90::GMMA::Major;
    constexpr int kSteps = 4, kPanelBytes = kSlabBytes / 2;
    constexpr Major kOfA = P::kTurnedA ? Major::MN : Major::K;
    constexpr Major kOfB = P::kTurnedB ? Major::MN : Major::K;
    using Shape = cute::Shape<cute::_64, cute::Int<2 * kCount>, cute::Int<P::kDepth / kSteps>>;
    using Op = decltype(cute::SM90::GMMA::ss_op_selector<typename P::A, typename P::B, float, Shape,
                                                         kOfA, kOfB>());
    const auto describe = [](const uint8_t* operand, bool turned, int k) {
      return Describe(operand, turned ? kPanelBytes : 16) +
             k * (turned ? kPanelBytes : kPanelRowBytes) / kSteps / 16;
    };
    const uint8_t* lhs = shared_.slabs[stage][0] + group_ * kPanelBytes;
    Pin(result);
    cute::warpgroup_arrive();
#pragma unroll
    for (int k = 0; k < kSteps; ++k) {
      Issue<Op>(result, std::make_index_sequence<kCount>(), add || k > 0,
                describe(lhs, P::kTurnedA, k),
                describe(shared_.slabs[stage][slab], P::kTurnedB, k));
    }
    cute::warpgroup_commit_batch();
  }

  __device__ __forceinline__ void AddInPlace(Sums& sums, int blocks, bool add) {
    const auto start = [&](bool add) {
      const int stage = shared_.ring.Await(step_++);
      Start(sums, stage, 1, add);
      return stage;
    };
    shared_.ring.template MainLoop<1>(blocks, add, start, [] {}, sums);
  }

  // Half the columns at a time, for want of registers. The other warp group fills the gaps.
  __device__ __forceinline__ void Promote(Sums& sums, int blocks, float scale) {
    constexpr int kCount = kTileColumns / 4;
    const bool has_scales = args_.lhs.block_scales[0];
    for (int block = 0; block < blocks; ++block, ++step_) {
      const int stage = shared_.ring.Await(step_);
      const float* row_scales = shared_.row_scales[stage] + group_ * kGroupRows;
      const float* column_scales = shared_.column_scales[stage];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float products[kCount], factors[] = {scale, scale};
        Start(products, stage, 1 + half, false);
        if constexpr (P::kAccumulation == Accumulation::kByVectors) {
          for (int row : {0, 1}) factors[row] *= row_scales[ThreadRow(row)];
          Finish<0>(products);
#pragma unroll
          for (int i = 0; i < kCount; i += 4) {
            const auto [left, right] = *reinterpret_cast<const float2*>(column_scales + half * 128 +
                                                                        ThreadColumn(SlotOf(i)));
#pragma unroll
            for (int j = i; j < i + 4; ++j) {
              float& sum = sums[half * kCount + j];
              sum = fmaf(products[j] * factors[RowOf(j)], j % 2 ? right : left, sum);
            }
          }
          if (half == 1) shared_.ring.Free(stage);
        } else {
          if (has_scales) {
            for (int row : {0, 1}) factors[row] *= row_scales[ThreadRow(row)] * column_scales[half];
          }
          Finish<0>(products);
          if (half == 1) shared_.ring.Free(stage);
#pragma unroll
          for (int i = 0; i < kCount; ++i) {
            sums[half * kCount + i] = fmaf(products[i], factors[RowOf(i)], sums[half * kCount + i]);
          }
        }
      }
    }
  }

  const GroupedGemmArgs& args_;
  Shared<P>& shared_;
  const int group_;
  uint32_t step_ = 0;
};

}  // namespace te::grouped
