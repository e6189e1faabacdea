// FP8 casts with a scale for each row. A group of threads holds a row, so it is read once.

#include "prologues.cuh"
#include "token_rows.cuh"

namespace te {
namespace {

constexpr int kBlockThreads = 256, kMaxThreads = 512, kVectors = 4;

// The values of a row from the column `first` on, and zeros past its end.
template <class P, class T>
__device__ __forceinline__ void Compute(const Source& source, int64_t row, int first,
                                        Vec<T> (&held)[kVectors]) {
  const int cols = source.keep && !__ldg(source.keep + row) ? 0 : source.cols - first;
  Vec<T> inputs[kVectors][P::kInputs] = {};
#pragma unroll
  for (int i = 0; i < P::kInputs; ++i) {
    const T* from = static_cast<const T*>(source.inputs[i]) + row * source.cols + first;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (RowGroup::Column(v) < cols) inputs[v][i] = Vec<T>::Load(from, RowGroup::Column(v));
    }
  }
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    held[v] = inputs[v][0];
    if (std::is_same_v<P, Unchanged<T>> || RowGroup::Column(v) >= cols) continue;
    Floats values[1];
    P(source, first + RowGroup::Column(v))(source, row, inputs[v], values);
    held[v] = Vec<T>::Pack(values[0]);
  }
}

// A row that is wider than a group can hold goes in parts. All but the first are computed twice.
template <class P>
__device__ __forceinline__ void CastRow(const TokenCastArgs& args, RowGroup& group, int64_t row,
                                        bool active) {
  constexpr int kPartCols = kMaxThreads * kVectors * kLanes;
  const int cols = args.source.cols, parts = unsigned(cols + kPartCols - 1) / kPartCols;
  float amax = 0.f, scale = 1.f;
#pragma unroll 1
  for (int step = 1 - parts; step < parts; ++step) {
    const int first = abs(step) * kPartCols;
    Vec<typename P::Element> held[kVectors];
    Compute<P>(args.source, row, first, held);
    amax = fmaxf(amax, FiniteAmax(held));
    if (step == 0) {
      amax = args.measured ? __ldg(args.measured + row) : group.Amax(amax);
      scale = TokenScale(amax);
      if (args.sampled) {
        const float own = RowGroup::Column(0) < kTokenSampleCols ? AmaxOf<false>(held, 1) : 0.f;
        const float guess = TokenScale(group.Amax(own), kTokenHeadroom);
        scale = Fits(amax, guess, false) ? guess : scale;
      }
      if (active && threadIdx.x == 0) {
        (args.amax ? args.amax : args.scale_inv)[row] = args.amax ? amax : Inverse(scale);
      }
      if (args.amax) return;
    }
    if (step >= 0 && active) StoreCast(held, scale, args.data + row * cols + first, cols - first);
  }
}

template <class P>
__global__ void __launch_bounds__(kMaxThreads, sizeof(Patch<P, kVectors>) <= 64 ? 2 : 1)
    TokenCastKernel(const __grid_constant__ TokenCastArgs args) {
  __shared__ RowGroup::Scratch scratch;
  RowGroup group(scratch);
  const int64_t rows = args.source.rows, stride = gridDim.x * blockDim.y;
  const int64_t start = blockIdx.x * blockDim.y;
  if (args.only) {
    // Few rows are wanted, so a block looks at all its flags at once.
    bool any = false;
    for (int64_t row = start + threadIdx.y + threadIdx.x * stride; row < rows;
         row += blockDim.x * stride) {
      any |= args.only[row];
    }
    if (!__syncthreads_or(any)) return;
  }
  for (int64_t top = start; top < rows; top += stride) {
    const int64_t row = min(top + threadIdx.y, rows - 1);
    if (args.only && !__syncthreads_or(args.only[row])) continue;
    CastRow<P>(args, group, row, top + threadIdx.y < rows);
  }
}

template <class P>
cudaError_t Launch(const TokenCastArgs& args, cudaStream_t stream) {
  const int64_t vectors = std::min<int64_t>(args.source.cols / kLanes, kMaxThreads * kVectors);
  const dim3 block = RowGroup::Block(vectors, kVectors, kBlockThreads);
  const int64_t all = CeilDiv(args.source.rows, block.y);
  const int blocks = args.only ? ResidentBlocks(TokenCastKernel<P>, block.x * block.y, all) : all;
  TokenCastKernel<P><<<blocks, block, 0, stream>>>(args);
  return cudaGetLastError();
}

}  // namespace

cudaError_t LaunchTokenCast(const TokenCastArgs& args, cudaStream_t stream) {
  const Source& source = args.source;
  const bool gated = source.prologue == Prologue::kGated;
  if (IsForExperts(source)) {
    return (gated ? Launch<ExpertActivated<true, false>>
                  : Launch<ExpertActivated<false, false>>)(args, stream);
  }
  return WithType(source.dtype, [&](auto element) {
    using T = decltype(element);
    if (source.prologue == Prologue::kNone) return Launch<Unchanged<T>>(args, stream);
    return (gated ? Launch<Activated<T, true, false>> : Launch<Activated<T, false, false>>)(args,
                                                                                            stream);
  });
}

}  // namespace te
