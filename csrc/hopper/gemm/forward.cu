// The GEMM that ends in an activation.

#include "activation.cuh"

cudaError_t te::LaunchActivatedGemm(const ActivatedGemmArgs& args, cudaStream_t stream) {
  using namespace gemm;
  if (args.products.count == 2)
    return LaunchTensorCasts<E4M3, Activating<true, false>>(args, stream);
  return LaunchTensorCasts<E4M3, Activating<false, false>>(args, stream);
}
