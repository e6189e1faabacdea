// The handler that adds up rows by their ids.

#include "call.h"

namespace te {
namespace {

ffi::Error SegmentSum(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                      Word buffers, bool long_segments) {
  Call call(stream, buffers, operands, results);
  const Buffer rows = call.Required("rows"), totals = call.Required("totals");
  if (!IsFloat(rows) || !IsFloat(totals) || !IsMatrix(rows, 8) || !IsMatrix(totals, 8) ||
      rows.dimensions()[1] != totals.dimensions()[1]) {
    return Invalid("rows and their totals are float matrices of one width, a multiple of 8");
  }
  const Buffer addend = call.Optional("addend");
  const SegmentSumArgs args = {
      .dtype = TypeOf(rows),
      .total_dtype = TypeOf(totals),
      .count = rows.dimensions()[0],
      .segments = totals.dimensions()[0],
      .cols = rows.dimensions()[1],
      .rows = Data(rows),
      .addend = Data(addend),
      .ids = Data<int32_t>(call.Required("ids")),
      .order = Data<int32_t>(call.Required("order")),
      .factors = Data<float>(call.Optional("factors")),
      .totals = Data(totals),
  };
  call.Require(!args.addend || IsLike(addend, totals), "an addend is like the totals");
  call.Require(!long_segments || (args.addend && !args.factors),
               "long segments have an addend, and no factors");
  if (const ffi::Error mistake = call.Check(); mistake.failure()) return mistake;
  if (!long_segments) return Checked("segment sum", LaunchShortSegmentSum(args, stream));
  const cudaError_t error = CopyUnlessAliased(addend, totals, stream);
  return Checked("segment sum", error ? error : LaunchLongSegmentSum(args, stream));
}

}  // namespace

TE_DEFINE_HANDLER(kSegmentSum, SegmentSum, BindCall().Attr<bool>("long_segments"));

}  // namespace te
