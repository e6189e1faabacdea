// The GEMM that ends in an activation's gradients.

#include "activation.cuh"

namespace te::gemm {
namespace {

template <class A, int kWidth>
cudaError_t WithGate(const ActivatedGemmArgs& args, cudaStream_t stream) {
  if (args.inputs[1]) return LaunchActivating<A, Activating<kWidth, true, true>>(args, stream);
  return LaunchActivating<A, Activating<kWidth, false, true>>(args, stream);
}

}  // namespace
}  // namespace te::gemm

cudaError_t te::LaunchActivatedGemmGradient(const ActivatedGemmArgs& given, cudaStream_t stream) {
  using namespace gemm;
  ActivatedGemmArgs args = given;
#ifdef TE_TUNING
  args.products.bias[2] = Knob("TE_PREFETCH", 1) ? &args : nullptr;
  if (Knob("TE_WIDTH", 128) == 192 && args.products.lhs_e5m2)
    return WithGate<E5M2, 192>(args, stream);
#endif
  return (args.products.lhs_e5m2 ? WithGate<E5M2, 128> : WithGate<E4M3, 128>)(args, stream);
}
