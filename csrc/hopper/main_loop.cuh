// The main loop of the dense and the grouped GEMM.
#pragma once

#include "ring.cuh"
#include "wgmma.cuh"

namespace te {

// Blocks work in clusters of two, on tiles that lie one above the other and so share their rhs.
constexpr int kCluster = 2;

// Either block of the cluster may write a stage next, so a warp frees it in both.
template <int kStages>
struct ClusterRing : Ring<kStages> {
  __device__ void Init(int fillers, int reading_warps) {
    Ring<kStages>::Init(fillers, kCluster * reading_warps);
  }

  __device__ void Free(uint32_t stage) {
    __syncwarp();
    this->freed[stage].arrive(threadIdx.x % 32, threadIdx.x % 32 < kCluster);
  }

  // Multiplies a depth of one or more blocks, and keeps two in flight. The first replaces the sums
  // unless `add`. `start(add)` starts the next block's matmuls and returns its stage, and
  // `started()` runs once the last are started.
  template <int kBlock, class Start, class Started, class... Sums>
  __device__ __forceinline__ void MainLoop(int depth, bool add, Start start, Started started,
                                           Sums&... sums) {
    uint32_t before = start(add);
#pragma unroll 1
    for (int done = kBlock; done < depth; done += kBlock) {
      const uint32_t stage = start(true);
      cute::warpgroup_wait<1>();
      Free(before);
      before = stage;
    }
    started();
    Finish<0>(sums...);
    Free(before);
  }
};

}  // namespace te
