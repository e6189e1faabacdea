// The FP8 grouped GEMMs. Both operands store the contracted axis last.

#include "cutlass_gemm.cuh"

namespace te {
namespace {

using E4M3 = cutlass::float_e4m3_t;
using E5M2 = cutlass::float_e5m2_t;
using Store = cutlass::epilogue::PtrArrayTmaWarpSpecializedCooperative;
using Fast = Tiling<128, 256, 128,
                    cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperativeFP8FastAccum, Store>;
// Split accumulation holds each sum twice, so its tile is half the size. Its clusters lie along the
// columns, because a group's rows are rounded up to whole clusters.
using Split =
    Tiling<128, 128, 128, cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperative, Store, 1, 2>;

template <class A, class B>
cudaError_t Launch(const GroupedGemmArgs& args, const Problems& problems, cudaStream_t stream) {
  return args.fast_accumulation
             ? CutlassGemm<A, RowMajor, B, ColumnMajor, Fast>::Launch(args, problems, stream)
             : CutlassGemm<A, RowMajor, B, ColumnMajor, Split>::Launch(args, problems, stream);
}

}  // namespace

cudaError_t LaunchFP8(const GroupedGemmArgs& args, const Problems& problems, cudaStream_t stream) {
  const bool lhs_e5m2 = args.lhs_type == Element::kE5M2, rhs_e5m2 = args.rhs_type == Element::kE5M2;
  if (lhs_e5m2 && rhs_e5m2) return cudaErrorInvalidValue;
  if (lhs_e5m2) return Launch<E5M2, E4M3>(args, problems, stream);
  return (rhs_e5m2 ? Launch<E4M3, E5M2> : Launch<E4M3, E4M3>)(args, problems, stream);
}

}  // namespace te
