// The GEMM that ends in an activation.

#include "activation.cuh"

cudaError_t te::LaunchActivatedGemm(const ActivatedGemmArgs& args, cudaStream_t stream) {
  using namespace gemm;
#ifdef TE_TUNING
  if (Knob("TE_WIDTH", 128) == 192) {
    if (args.products.count == 2)
      return LaunchActivating<E4M3, Activating<192, true, false>>(args, stream);
    return LaunchActivating<E4M3, Activating<192, false, false>>(args, stream);
  }
#endif
  if (args.products.count == 2)
    return LaunchActivating<E4M3, Activating<128, true, false>>(args, stream);
  return LaunchActivating<E4M3, Activating<128, false, false>>(args, stream);
}
