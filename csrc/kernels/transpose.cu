// Transposes bytes that are quantized already, group by group if asked.

#include "scales.cuh"

namespace te {
namespace {

// Four E4M3 values times a power of two of at most 1. Float16 holds all that does not round to 0.
__device__ uint32_t Rescaled(uint32_t bytes, __half2 factor) {
  const auto two = [&](uint16_t pair) {
    const __half2 product = __hmul2(__nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3), factor);
    return uint32_t{__nv_cvt_halfraw2_to_fp8x2(product, __NV_SATFINITE, __NV_E4M3)};
  };
  return __byte_perm(two(bytes), two(bytes >> 16), 0x5410);
}

template <bool kRescales>
__global__ void __launch_bounds__(kTileThreads) TransposeKernel(const TransposeArgs args) {
  __shared__ TransposedTile tile;
  const unsigned across = CeilDiv(args.cols, kCastTile);
  const int64_t place = int64_t{blockIdx.x / across} * kCastTile;
  const int64_t col0 = int64_t{blockIdx.x % across} * kCastTile;

  int64_t first = place, end = args.rows;
  if (args.tiles) {
    first = args.tiles[blockIdx.x / across].first;
    end = args.tiles[blockIdx.x / across].end;
    if (first >= end) return;
  }

  const int thread_col = threadIdx.x % kThreadsAcross;
  const int64_t col = col0 + thread_col * kLanes;
  const auto tile_row = [](int r) { return r / 4 * 64 + threadIdx.x / kThreadsAcross * 4 + r % 4; };
  uint2 rows[8];
  float scale_inv[8];
#pragma unroll
  for (int r = 0; r < 8; ++r) {
    const int64_t own = first + tile_row(r);
    const int64_t row = own >= end ? -1 : args.index ? __ldg(args.index + own) : own;
    const bool inside = row >= 0 && row < args.rows && col < args.cols;
    rows[r] =
        inside ? __ldg(reinterpret_cast<const uint2*>(args.from + row * args.cols + col)) : uint2{};
    if (kRescales) scale_inv[r] = inside ? __ldg(args.scale_inv + row) : 0.f;
  }
  if constexpr (kRescales) {
    const float common = Inverse(__ldg(args.common));
#pragma unroll
    for (int r = 0; r < 8; ++r) {
      const __half2 factor = __float2half2_rn(scale_inv[r] * common);
      rows[r] = {Rescaled(rows[r].x, factor), Rescaled(rows[r].y, factor)};
    }
  }
  tile.Write(rows, tile_row(0), thread_col);
  tile.Write(rows + 4, tile_row(4), thread_col);
  __syncthreads();
  tile.Flush(args.to, args.pitch, args.cols, place, col0);
}

}  // namespace

cudaError_t LaunchTranspose(const TransposeArgs& args, cudaStream_t stream) {
  const int64_t tiles = CeilDiv(args.pitch, kCastTile) * CeilDiv(args.cols, kCastTile);
  const auto kernel = args.scale_inv ? TransposeKernel<true> : TransposeKernel<false>;
  kernel<<<tiles, kTileThreads, 0, stream>>>(args);
  return cudaGetLastError();
}

}  // namespace te
