// Adds each token's gradient to its row of a table, with no atomics and in a fixed order.
//
// The tokens come sorted by id. The block at the start of each run of equal ids sums that run, for
// 256 columns. Its warps take turns along the run, since a frequent word has thousands of tokens.

#include "common.cuh"

namespace te {
namespace {

constexpr int kWarps = 8;
constexpr int kColumns = 32 * kLanes;

// Where the run of the id at `start` ends. Most runs are short, so the search widens from there.
__device__ int RunEnd(const int32_t* ids, int start, int count) {
  int inside = start, step = 1;
  for (; step < count - inside && ids[inside + step] == ids[start]; step *= 2) inside += step;
  for (step /= 2; step > 0; step /= 2) {
    if (step < count - inside && ids[inside + step] == ids[start]) inside += step;
  }
  return inside + 1;
}

template <class T, class Table>
__global__ void __launch_bounds__(32 * kWarps)
    EmbeddingGradientKernel(const __grid_constant__ EmbeddingGradientArgs args) {
  __shared__ Vec<float> by_warp[kWarps][32];
  const int start = blockIdx.x, id = args.ids[start];
  if (id < 0 || id >= args.words || (start > 0 && args.ids[start - 1] == id)) return;
  const int end = RunEnd(args.ids, start, args.tokens);
  const int warps = min(kWarps, end - start), warp = threadIdx.y;
  const int64_t col = int64_t{blockIdx.y} * kColumns + threadIdx.x * kLanes;
  const bool inside = col < args.cols;

  Floats sum = {}, values;
  const auto add = [&](const auto& vector) {
    vector.Unpack(values);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) sum[i] += values[i];
  };
  if (inside) {
#pragma unroll 8
    for (int place = start + warp; place < end; place += kWarps) {
      add(Vec<T>::Load(args.rows, __ldg(args.order + place) * args.cols + col));
    }
  }
  if (warps > 1) {
    by_warp[warp][threadIdx.x] = Vec<float>::Pack(sum);
    __syncthreads();
  }
  if (warp != 0 || !inside) return;
  for (int other = 1; other < warps; ++other) add(by_warp[other][threadIdx.x]);
  add(Vec<Table>::Load(args.table, id * args.cols + col));
  Vec<Table>::Pack(sum).Store(args.table, id * args.cols + col);
}

}  // namespace

cudaError_t LaunchEmbeddingGradient(const EmbeddingGradientArgs& args, cudaStream_t stream) {
  const dim3 grid(args.tokens, CeilDiv(args.cols, kColumns)), block(32, kWarps);
  return WithType(args.dtype, [&](auto element) {
    return WithType(args.table_dtype, [&](auto stored) {
      EmbeddingGradientKernel<decltype(element), decltype(stored)>
          <<<grid, block, 0, stream>>>(args);
      return cudaGetLastError();
    });
  });
}

}  // namespace te
