// Activations and their gradients on their own, without a cast.

#include "prologues.cuh"

namespace te {
namespace {

constexpr int kThreads = 256;

template <class P>
__global__ void __launch_bounds__(kThreads)
    ActivationKernel(const __grid_constant__ Source source, void* first, void* second) {
  using T = typename P::Element;
  const int64_t offset = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kLanes;
  if (offset >= source.rows * source.cols) return;
  Vec<T> inputs[P::kInputs];
#pragma unroll
  for (int i = 0; i < P::kInputs; ++i) inputs[i] = Vec<T>::Load(source.inputs[i], offset);
  Floats values[P::kOutputs];
  P(source, 0)(source, 0, inputs, values);
  Vec<T>::Pack(values[0]).Store(first, offset);
  if constexpr (P::kOutputs == 2) Vec<T>::Pack(values[1]).Store(second, offset);
}

}  // namespace

cudaError_t LaunchActivation(const Source& source, void* const (&outputs)[kMaxOutputs],
                             cudaStream_t stream) {
  const int64_t blocks = CeilDiv(source.rows * source.cols, kThreads * kLanes);
  return WithActivation(source, [&](auto tag) {
    using P = typename decltype(tag)::Type;
    ActivationKernel<P><<<blocks, kThreads, 0, stream>>>(source, outputs[0], outputs[1]);
    return cudaGetLastError();
  });
}

}  // namespace te
