// FP8 casts with a scale for each row. A group of threads holds a row, so it is read once.

#include "prologues.cuh"
#include "row_group.cuh"
#include "scales.cuh"

namespace te {
namespace {

constexpr int kBlockThreads = 256, kMaxThreads = 512, kVectors = 4;

// A row that is wider than a group can hold goes in parts. All but the first are computed twice.
template <class P>
__device__ __forceinline__ void CastRow(const TokenCastArgs& args, RowGroup& group, int64_t row,
                                        bool active) {
  using T = typename P::Element;
  const Source& source = args.source;
  const int part_cols = blockDim.x * kVectors * kLanes, parts = CeilDiv(source.cols, part_cols);
  float amax = 0.f, sample = 0.f, scale = 1.f;
#pragma unroll 1
  for (int step = 1 - parts; step < parts; ++step) {
    const int first = abs(step) * part_cols;
    const auto inside = [&](int v) { return first + RowGroup::Column(v) < source.cols; };
    Patch<P, kVectors> patch;
    Vec<T> held[kVectors];
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (inside(v)) patch.LoadRow(source, v, row, first + RowGroup::Column(v));
    }
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (!inside(v)) continue;
      Floats values[1];
      PrologueAt<P>(source, row, first + RowGroup::Column(v))(source, row, patch.inputs[v], values);
      UpdateFiniteAmax(amax, values[0]);
      if (v == 0 && first + RowGroup::Column(v) < kTokenSampleCols) {
        UpdateFiniteAmax(sample, values[0]);
      }
      held[v] = Vec<T>::Pack(values[0]);
    }
    if (step == 0) {
      const float2 found = group.Max({amax, sample});
      if (args.amax) {
        if (active && threadIdx.x == 0) args.amax[row] = found.x;
        return;
      }
      scale = TokenScale(found.y, kTokenHeadroom);
      if (!args.sampled || !Fits(found.x, scale, false)) {
        scale = TokenScale(args.measured ? __ldg(args.measured + row) : found.x);
      }
      if (active && threadIdx.x == 0) args.scale_inv[row] = Inverse(scale);
    }
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (step < 0 || !active || !inside(v)) continue;
      Floats values;
      held[v].Unpack(values);
      *reinterpret_cast<uint2*>(args.data + row * source.cols + first + RowGroup::Column(v)) =
          Encode(false, values, [&](int) { return scale; });
    }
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
