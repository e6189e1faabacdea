// Handlers for the kernels that work on groups of rows: the grouped GEMM, and the transpose.

#include "call.h"
#include "hopper/grouped_gemm.h"

namespace te {
namespace {

Element ElementOf(const Buffer& buffer) {
  const ffi::DataType type = buffer.element_type();
  return type == ffi::F8E4M3FN ? Element::kE4M3
         : type == ffi::F8E5M2 ? Element::kE5M2
                               : Element::kBF16;
}

ffi::Error GroupedGemm(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                       Word buffers, Word gemm, int64_t rows, int64_t k, int64_t n,
                       bool fast_accumulation) {
  Call call(buffers, operands, results);
  const Buffer lhs = call.Required("lhs"), rhs = call.Required("rhs");
  const Buffer starts = call.Required("starts"), ends = call.Required("ends");
  const Buffer out = call.Required("out"), workspace = call.Required("workspace");
  call.Require(starts.element_type() == ffi::S32 && ends.element_type() == ffi::S32,
               "the bounds of groups are int32");
  if (k % 16 || n % 16 || out.element_type() != ffi::BF16 ||
      starts.element_count() != ends.element_count()) {
    return Invalid("a grouped GEMM writes bfloat16, and takes K and N in multiples of 16");
  }
  const GroupedGemmArgs args = {
      .kind = call.Choose<GroupedKind>("gemm", gemm,
                                       {{"fprop", GroupedKind::kProject},
                                        {"dgrad", GroupedKind::kProjectBack},
                                        {"wgrad", GroupedKind::kOuterProduct}}),
      .lhs_type = ElementOf(lhs),
      .rhs_type = ElementOf(rhs),
      .fast_accumulation = fast_accumulation,
      .groups = static_cast<int64_t>(starts.element_count()),
      .rows = rows,
      .k = k,
      .n = n,
      .starts = Data<int32_t>(starts),
      .ends = Data<int32_t>(ends),
      .lhs = Data(lhs),
      .rhs = Data(rhs),
      .scale = Data<float>(call.Required("scale")),
      .out = Data(out),
      .workspace = Data(workspace),
      .workspace_bytes = static_cast<int64_t>(workspace.size_bytes()),
  };
  if (const ffi::Error mistake = call.Check(); mistake.failure()) return mistake;
  return Checked("grouped GEMM", LaunchGroupedGemm(args, stream));
}

ffi::Error Transpose(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                     Word buffers) {
  Call call(buffers, operands, results);
  const Buffer from = call.Required("from"), to = call.Required("to");
  const Buffer starts = call.Optional("starts");
  if (!IsMatrix(from, 8) || !IsMatrix(to, 16) || to.dimensions()[0] != from.dimensions()[1] ||
      from.size_bytes() != from.element_count()) {
    return Invalid(
        "a transpose takes bytes, in rows of a multiple of 8, to rows of a multiple of 16");
  }
  const TransposeArgs args = {
      .from = Data<uint8_t>(from),
      .to = Data<uint8_t>(to),
      .rows = from.dimensions()[0],
      .cols = from.dimensions()[1],
      .pitch = to.dimensions()[1],
      .groups = static_cast<int64_t>(starts.element_count()),
      .starts = Data<int32_t>(starts),
      .ends = Data<int32_t>(call.Optional("ends")),
      .places = Data<int32_t>(call.Optional("places")),
  };
  if (const ffi::Error mistake = call.Check(); mistake.failure()) return mistake;
  return Checked("transpose", LaunchTranspose(args, stream));
}

}  // namespace

TE_DEFINE_HANDLER(kGroupedGemm, GroupedGemm,
                  BindCall()
                      .Attr<Word>("gemm")
                      .Attr<int64_t>("rows")
                      .Attr<int64_t>("k")
                      .Attr<int64_t>("n")
                      .Attr<bool>("fast_accumulation"));
TE_DEFINE_HANDLER(kTranspose, Transpose, BindCall());

}  // namespace te
