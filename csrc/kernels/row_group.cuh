// Reductions over a row group: the blockDim.x threads, a whole number of warps, that share a row.
#pragma once

#include "common.cuh"

namespace te {

// Every thread of the block must make the same calls.
class RowGroup {
 public:
  using Scratch = float2[2][32];

  __device__ explicit RowGroup(Scratch& scratch) : scratch_(scratch) {}

  // Row groups of enough warps for `vectors` of a row, `per_thread` each, in blocks of about
  // `threads`.
  static dim3 Block(int64_t vectors, int per_thread, int threads) {
    const int group = CeilDiv(vectors, 32 * per_thread) * 32;
    return dim3(group, std::max(1, threads / group));
  }

  // The first column of this thread's nth vector.
  __device__ static int Column(int n) { return (n * blockDim.x + threadIdx.x) * kLanes; }

  __device__ float Max(float v) {
    return Reduce({v, 0.f}, [](float2 a, float2 b) { return float2{fmaxf(a.x, b.x), 0.f}; }).x;
  }
  // Of magnitudes, which order like their bits.
  __device__ float Amax(float v) {
    const uint32_t bits = __reduce_max_sync(kFullWarp, __float_as_uint(v));
    const int warps = blockDim.x / 32, lane = threadIdx.x % 32;
    if (warps == 1) return __uint_as_float(bits);
    float2* partials = scratch_[turn_ ^= 1] + threadIdx.y * warps;
    if (lane == 0) partials[threadIdx.x / 32].x = __uint_as_float(bits);
    __syncthreads();
    const uint32_t own = lane < warps ? __float_as_uint(partials[lane].x) : 0u;
    return __uint_as_float(__reduce_max_sync(kFullWarp, own));
  }
  __device__ float2 Sum(float2 v) {
    return Reduce(v, [](float2 a, float2 b) { return float2{a.x + b.x, a.y + b.y}; });
  }
  __device__ float Sum(float v) {
    return Reduce({v, 0.f}, [](float2 a, float2 b) { return float2{a.x + b.x, 0.f}; }).x;
  }

 private:
  template <class Combine>
  __device__ float2 Reduce(float2 v, Combine combine) {
#pragma unroll
    for (int step = 16; step > 0; step /= 2) {
      v = combine(v,
                  {__shfl_xor_sync(kFullWarp, v.x, step), __shfl_xor_sync(kFullWarp, v.y, step)});
    }
    const int warps = blockDim.x / 32;
    if (warps == 1) return v;
    // Two buffers in turn need one barrier for each reduction.
    float2* partials = scratch_[turn_ ^= 1] + threadIdx.y * warps;
    if (threadIdx.x % 32 == 0) partials[threadIdx.x / 32] = v;
    __syncthreads();
    v = partials[0];
    for (int warp = 1; warp < warps; ++warp) v = combine(v, partials[warp]);
    return v;
  }

  Scratch& scratch_;
  int turn_ = 0;
};

}  // namespace te
