// The bfloat16 grouped GEMMs. They read either layout, so nothing is transposed first.

#include "cutlass_gemm.cuh"

namespace te {
namespace {

using Wide = Tiling<128, 256, 64, cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperative,
                    cutlass::epilogue::PtrArrayTmaWarpSpecializedCooperative>;

template <class LayoutA, class LayoutB>
using Gemm = CutlassGemm<cutlass::bfloat16_t, LayoutA, cutlass::bfloat16_t, LayoutB, Wide>;

}  // namespace

cudaError_t LaunchBF16(const GroupedGemmArgs& args, const Problems& problems, cudaStream_t stream) {
  switch (args.kind) {
    case GroupedKind::kProject:
      return Gemm<RowMajor, RowMajor>::Launch(args, problems, stream);
    case GroupedKind::kProjectBack:
      return Gemm<RowMajor, ColumnMajor>::Launch(args, problems, stream);
    case GroupedKind::kOuterProduct:
      return Gemm<ColumnMajor, RowMajor>::Launch(args, problems, stream);
  }
  return cudaErrorInvalidValue;
}

}  // namespace te
