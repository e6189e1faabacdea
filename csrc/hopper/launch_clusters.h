// Launches a persistent kernel, with as many clusters as run at once.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <atomic>
#include <climits>

namespace te {

struct Clusters {
  unsigned blocks, threads, shared_bytes;  // Of a cluster, and of a block.
  int most = INT_MAX;
};

template <auto kKernel, class... Args>
cudaError_t LaunchClusters(const Clusters& of, cudaStream_t stream, const Args&... args) {
  constexpr int kMostDevices = 64;
  static std::atomic<int> known[kMostDevices];
  int device = 0;
  if (const cudaError_t error = cudaGetDevice(&device)) return error;
  int count = device < kMostDevices ? known[device].load() : 0;
  if (!count) {
    // Not every multiprocessor has a partner.
    const cudaLaunchConfig_t config = {dim3(of.blocks), dim3(of.threads), of.shared_bytes};
    cudaError_t error =
        cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, of.shared_bytes);
    if (!error) error = cudaOccupancyMaxActiveClusters(&count, kKernel, &config);
    if (error) return error;
    if (device < kMostDevices) known[device] = count;
  }
  kKernel<<<of.blocks * std::min(count, of.most), of.threads, of.shared_bytes, stream>>>(args...);
  return cudaGetLastError();
}

}  // namespace te
