// The grouped GEMM's results. Each warp sends its 16 rows off by itself, 64 columns at a time.
#pragma once

#include <cute/arch/copy_sm90.hpp>
#include <type_traits>

#include "multiply.cuh"

namespace te::grouped {

__device__ inline const float* BiasOf(const GroupedGemmArgs& args, int row) {
  const unsigned picked = __ldg(args.bias_index + row);
  return picked < args.bias_rows ? args.bias + int64_t{picked} * args.n : nullptr;
}

// The factors of a thread's two rows.
template <class P>
__device__ __forceinline__ float2 RowScales(const GroupedGemmArgs& args, const Tile& tile,
                                            int warp) {
  const auto of = [&](int i) {
    const int own = tile.row + warp * kWarpRows + threadIdx.x % 32 / 4 + 8 * i;
    if (sizeof(typename P::A) > 1 || !args.row_scales || own >= tile.end) return 1.f;
    const unsigned row = args.lhs.index ? __ldg(args.lhs.index + own) : own;
    return row < args.lhs.data_rows ? __ldg(args.row_scales + row) : 1.f;
  };
  return {of(0), of(1)};
}

// Zeroes the rows that are in no group.
__device__ inline void FillSpareRows(const GroupedGemmArgs& args, int warp) {
  const int before = __ldg(args.starts), end = __ldg(args.ends + args.groups - 1);
  for (int i = blockIdx.x * kMultiplyingWarps + warp; i < before + args.m - end;
       i += gridDim.x * kMultiplyingWarps) {
    const int row = i < before ? i : i - before + end;
    uint4* to = static_cast<uint4*>(args.out) + int64_t{row} * args.n / 8;
    for (int chunk = threadIdx.x % 32; chunk < args.n / 8; chunk += 32) to[chunk] = {};
  }
}

// Zeroes the matrices of the groups that have no rows.
__device__ inline void FillEmptyGroups(const GroupedGemmArgs& args, int warp) {
  const int64_t size = int64_t{args.m} * args.n / 8, warps = gridDim.x * kMultiplyingWarps;
  for (int first = 0; first < args.groups; first += 32) {
    const int own = first + threadIdx.x % 32;
    const bool empty = own < args.groups && __ldg(args.starts + own) == __ldg(args.ends + own);
    for (unsigned left = __ballot_sync(~0u, empty); left; left &= left - 1) {
      uint4* to = static_cast<uint4*>(args.out) + (first + __ffs(left) - 1) * size;
      const int thread = (blockIdx.x * kMultiplyingWarps + warp) * 32 + threadIdx.x % 32;
      for (int64_t i = thread; i < size; i += 32 * warps) to[i] = {};
    }
  }
}

enum class Result { kPlain, kBiased, kTurned };

template <Result kResult, class P>
__device__ __forceinline__ void Store(const Sums& sums, float2 scales, const GroupedGemmArgs& args,
                                      const CUtensorMap& map, Shared<P>& shared, const Tile& tile,
                                      int warp) {
  constexpr bool kBiased = kResult == Result::kBiased, kTurned = kResult == Result::kTurned;
  const int lane = threadIdx.x % 32, line = lane % kWarpRows, row = tile.row + warp * kWarpRows;
  const Coordinates at = args.kind == GroupedKind::kOuterProduct
                             ? Coordinates{2 * tile.column, row, tile.group, 0}
                             : Ragged(2 * tile.column, row, tile.end);
  const float* biases[2] = {};
  for (int i = 0; kBiased && i < 2; ++i) {
    if (const int own = row + lane / 4 + 8 * i; own < tile.end) biases[i] = BiasOf(args, own);
  }
#pragma unroll
  for (int panel = 0; panel < kTileColumns / kPanelWidth; ++panel) {
    uint8_t* buffer = shared.out[warp][panel % P::kOutBuffers];
    uint32_t pairs[kPanelWidth / 4];
#pragma unroll
    for (int i = 0; i < kPanelWidth / 4; ++i) {
      const int first = panel * kPanelWidth / 2 + 2 * i;
      const int column = tile.column + ThreadColumn(SlotOf(first));
      const float* bias = biases[RowOf(first)];
      const float scale = RowOf(first) ? scales.y : scales.x;
      float2 pair = {sums[first] * scale, sums[first + 1] * scale};
      if (kBiased && bias && column < args.n) {
        const auto [left, right] = *reinterpret_cast<const float2*>(bias + column);
        pair = {pair.x + left, pair.y + right};
      }
      pairs[i] = Packed<cute::bfloat16_t>(pair.x, pair.y);
    }
    if (lane == 0) cute::tma_store_wait<P::kOutBuffers - 1>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      using Copy = std::conditional_t<kTurned, cute::SM90_U16x8_STSM_T, cute::SM90_U32x4_STSM_N>;
      // Turned, the buffer has a line of 16 values for each column.
      const int chunk = 2 * i + lane / kWarpRows;
      const int offset = kTurned ? (8 * chunk + line % 8) * 2 * kWarpRows + line / 8 * 16
                                 : line * kPanelRowBytes + (chunk ^ line % 8) * 16;
      Copy::copy(pairs[4 * i], pairs[4 * i + 1], pairs[4 * i + 2], pairs[4 * i + 3],
                 *reinterpret_cast<cute::uint128_t*>(buffer + offset));
    }
    cute::tma_store_fence();
    __syncwarp();
    if (lane == 0) {
      const int byte = kTurned ? 2 * row : at.byte + panel * kPanelRowBytes;
      const int first = kTurned ? tile.column + panel * kPanelWidth : at.row;
      cute::SM90_TMA_STORE_4D::copy(&map, buffer, byte, first, at.matrix, at.wrap);
      cute::tma_store_arrive();
    }
  }
}

}  // namespace te::grouped
