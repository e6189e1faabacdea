// Handlers for the kernels that work on groups of rows: the grouped GEMM, and the transpose.

#include "handlers.h"
#include "hopper/grouped_gemm.h"

namespace te {
namespace {

using Indices = ffi::Buffer<ffi::S32>;

Element ElementOf(const Buffer& buffer) {
  const ffi::DataType type = buffer.element_type();
  return type == ffi::F8E4M3FN ? Element::kE4M3
         : type == ffi::F8E5M2 ? Element::kE5M2
                               : Element::kBF16;
}

ffi::Error GroupedGemm(cudaStream_t stream, Buffer lhs, Buffer rhs, Indices starts, Indices ends,
                       Buffer scale, Output out, Output workspace, int32_t kind, int64_t rows,
                       int64_t k, int64_t n, bool fast_accumulation) {
  if (k % 16 || n % 16 || out->element_type() != ffi::BF16 ||
      starts.element_count() != ends.element_count()) {
    return Invalid("a grouped GEMM writes bfloat16, and takes K and N in multiples of 16");
  }
  const GroupedGemmArgs args = {
      .kind = static_cast<GroupedKind>(kind),
      .lhs_type = ElementOf(lhs),
      .rhs_type = ElementOf(rhs),
      .fast_accumulation = fast_accumulation,
      .groups = static_cast<int64_t>(starts.element_count()),
      .rows = rows,
      .k = k,
      .n = n,
      .starts = starts.typed_data(),
      .ends = ends.typed_data(),
      .lhs = Data(lhs),
      .rhs = Data(rhs),
      .scale = Data<float>(scale),
      .out = Data(*out),
      .workspace = Data(*workspace),
      .workspace_bytes = static_cast<int64_t>(workspace->size_bytes()),
  };
  return Checked("grouped GEMM", LaunchGroupedGemm(args, stream));
}

ffi::Error Transpose(cudaStream_t stream, Buffer from, Buffer starts, Buffer ends, Buffer places,
                     Output to) {
  if (!IsMatrix(from, 8) || !IsMatrix(*to, 16) || to->dimensions()[0] != from.dimensions()[1] ||
      from.size_bytes() != from.element_count()) {
    return Invalid(
        "a transpose takes bytes, in rows of a multiple of 8, to rows of a multiple of 16");
  }
  const TransposeArgs args = {
      .from = Data<uint8_t>(from),
      .to = Data<uint8_t>(*to),
      .rows = from.dimensions()[0],
      .cols = from.dimensions()[1],
      .pitch = to->dimensions()[1],
      .groups = static_cast<int64_t>(starts.element_count()),
      .starts = Data<int32_t>(starts),
      .ends = Data<int32_t>(ends),
      .places = Data<int32_t>(places),
  };
  return Checked("transpose", LaunchTranspose(args, stream));
}

}  // namespace

TE_DEFINE_HANDLER(kGroupedGemm, GroupedGemm,
                  ffi::Ffi::Bind()
                      .Ctx<Stream>()
                      .Arg<Buffer>()
                      .Arg<Buffer>()
                      .Arg<Indices>()
                      .Arg<Indices>()
                      .Arg<Buffer>()
                      .Ret<Buffer>()
                      .Ret<Buffer>()
                      .Attr<int32_t>("kind")
                      .Attr<int64_t>("rows")
                      .Attr<int64_t>("k")
                      .Attr<int64_t>("n")
                      .Attr<bool>("fast_accumulation"));
TE_DEFINE_HANDLER(kTranspose, Transpose,
                  ffi::Ffi::Bind()
                      .Ctx<Stream>()
                      .Arg<Buffer>()
                      .Arg<Buffer>()
                      .Arg<Buffer>()
                      .Arg<Buffer>()
                      .Ret<Buffer>());

}  // namespace te
