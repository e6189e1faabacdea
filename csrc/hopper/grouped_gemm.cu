// Describes each group's GEMM on the device, so that the host never learns the sizes.

#include <type_traits>

#include "grouped_gemm.h"

namespace te {
namespace {

constexpr int kThreads = 256, kBlocks = 264;
constexpr int64_t kOutBytes = 2;

__device__ void Describe(const GroupedGemmArgs& args, const Problems& problems, int g) {
  const bool fp8 = args.lhs_type != Element::kBF16;
  const int64_t start = args.starts[g], k = args.k, n = args.n, matrix = g * k * n;
  const int rows = args.ends[g] - start;
  struct Matrix {
    int64_t offset, pitch;
  } a, b, out;
  if (args.kind == GroupedKind::kProject) {
    problems.sizes[g] = {rows, int(n), int(k)};
    a = {start * k, k};
    b = fp8 ? Matrix{g * k, args.groups * k} : Matrix{matrix, n};
    out = {start * n, n};
  } else if (args.kind == GroupedKind::kProjectBack) {
    problems.sizes[g] = {rows, int(k), int(n)};
    a = {start * n, n};
    b = {matrix, n};
    out = {start * k, k};
  } else {
    // CUTLASS skips a problem with no rows, but not one with no depth.
    problems.sizes[g] = {rows ? int(k) : 0, int(n), rows};
    a = fp8 ? Matrix{start, args.rows} : Matrix{start * k, k};
    b = fp8 ? Matrix{start, args.rows} : Matrix{start * n, n};
    out = {matrix, n};
  }
  problems.a[g] = static_cast<const char*>(args.lhs) + a.offset * (fp8 ? 1 : 2);
  problems.b[g] = static_cast<const char*>(args.rhs) + b.offset * (fp8 ? 1 : 2);
  problems.out[g] = static_cast<char*>(args.out) + out.offset * kOutBytes;
  problems.a_pitch[g] = a.pitch;
  problems.b_pitch[g] = b.pitch;
  problems.out_pitch[g] = out.pitch;
}

// It also zeroes what no GEMM will write.
__global__ void __launch_bounds__(kThreads)
    DescribeKernel(const GroupedGemmArgs args, const Problems problems) {
  constexpr int64_t kStride = kThreads * kBlocks, kPerStore = sizeof(uint4) / kOutBytes;
  const int thread = blockIdx.x * kThreads + threadIdx.x;
  for (int g = thread; g < args.groups; g += kStride) Describe(args, problems, g);

  const auto zero = [&](int64_t from, int64_t to, int64_t width) {
    for (int64_t i = from * width / kPerStore + thread; i < to * width / kPerStore; i += kStride) {
      static_cast<uint4*>(args.out)[i] = {};
    }
  };
  if (args.kind == GroupedKind::kOuterProduct) {
    for (int g = 0; g < args.groups; ++g) {
      if (args.starts[g] == args.ends[g]) zero(g, g + 1, args.k * args.n);
    }
  } else {
    const int64_t width = args.kind == GroupedKind::kProject ? args.n : args.k;
    zero(0, args.starts[0], width);
    zero(args.ends[args.groups - 1], args.rows, width);
  }
}

}  // namespace

cudaError_t LaunchGroupedGemm(const GroupedGemmArgs& args, cudaStream_t stream) {
  GroupedGemmArgs rest = args;
  const auto take = [&](auto*& array) {
    const int64_t bytes = (args.groups * sizeof(*array) + 255) / 256 * 256;
    array = static_cast<std::remove_reference_t<decltype(array)>>(rest.workspace);
    rest.workspace = static_cast<char*>(rest.workspace) + bytes;
    rest.workspace_bytes -= bytes;
  };
  Problems problems = {};
  problems.count = args.groups;
  take(problems.sizes);
  for (auto* operand : {&problems.a, &problems.b}) take(*operand);
  take(problems.out);
  for (auto* pitch : {&problems.a_pitch, &problems.b_pitch, &problems.out_pitch}) take(*pitch);
  if (rest.workspace_bytes < 0) return cudaErrorMemoryAllocation;

  DescribeKernel<<<kBlocks, kThreads, 0, stream>>>(args, problems);
  if (const cudaError_t error = cudaGetLastError()) return error;
  return (args.lhs_type == Element::kBF16 ? LaunchBF16 : LaunchFP8)(rest, problems, stream);
}

}  // namespace te
