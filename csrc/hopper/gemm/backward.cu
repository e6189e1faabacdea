// The GEMM that ends in an activation's gradients.

#include "activation.cuh"

cudaError_t te::LaunchActivatedGemmGradient(const ActivatedGemmArgs& args, cudaStream_t stream) {
  using namespace gemm;
  const auto with_format = [&](auto format) {
    using A = decltype(format);
    if (args.inputs[1]) return LaunchTensorCasts<A, Activating<true, true>>(args, stream);
    return LaunchTensorCasts<A, Activating<false, true>>(args, stream);
  };
  return args.products.lhs_e5m2 ? with_format(E5M2()) : with_format(E4M3());
}
