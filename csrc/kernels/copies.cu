// Many small copies in one launch, where XLA would launch one kernel for each.

#include "common.cuh"

namespace te {
namespace {

constexpr int kThreads = 256;
// Kernel parameters hold 4 KiB.
constexpr int kSegmentsPerLaunch = 4096 / sizeof(Segment);

struct Segments {
  Segment items[kSegmentsPerLaunch];
};

__global__ void __launch_bounds__(kThreads) CopiesKernel(const __grid_constant__ Segments all) {
  const Segment& segment = all.items[blockIdx.x];
  for (int64_t i = blockIdx.y * kThreads + threadIdx.x; i < segment.count;
       i += gridDim.y * kThreads) {
    segment.to[i] = segment.from[i];
  }
}

}  // namespace

cudaError_t LaunchCopies(const Segment* segments, int64_t count, cudaStream_t stream) {
  for (int64_t done = 0; done < count; done += kSegmentsPerLaunch) {
    const int batch = std::min<int64_t>(kSegmentsPerLaunch, count - done);
    Segments all = {};
    int64_t longest = 1;
    for (int i = 0; i < batch; ++i) {
      all.items[i] = segments[done + i];
      longest = std::max(longest, all.items[i].count);
    }
    const dim3 grid(batch, std::min<int64_t>(CeilDiv(longest, kThreads), 32));
    CopiesKernel<<<grid, kThreads, 0, stream>>>(all);
  }
  return cudaGetLastError();
}

}  // namespace te
