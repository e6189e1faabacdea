// The handler for softmax, and with a cotangent for its gradient.

#include "call.h"

namespace te {
namespace {

ffi::Error Softmax(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   Word buffers, float scale, bool causal) {
  Call call(stream, buffers, operands, results);
  const Buffer input = call.Required("input"), mask = call.Optional("mask");
  const auto shape = input.dimensions();
  if (shape.size() != 4 || TypeOf(input) == DType::kF32 || shape[3] > kMaxSoftmaxKeys) {
    return Invalid("softmax takes 16-bit [batch, heads, queries, keys], with keys up to " +
                   std::to_string(kMaxSoftmaxKeys));
  }
  const int64_t rows = shape[0] * shape[1] * shape[2];
  const SoftmaxArgs args = {
      .dtype = TypeOf(input),
      .rows = rows,
      .queries = shape[2],
      .keys = shape[3],
      .rows_per_mask = Data(mask) ? rows / mask.dimensions()[0] : rows,
      .scale = scale,
      .causal = causal,
      .input = Data(input),
      .cotangent = Data(call.Optional("cotangent")),
      .mask = Data<uint8_t>(mask),
      .output = Data(call.Required("output")),
  };
  if (const ffi::Error mistake = call.Check(); mistake.failure()) return mistake;
  return Checked("softmax", LaunchSoftmax(args, stream));
}

}  // namespace

TE_DEFINE_HANDLER(kSoftmax, Softmax, BindCall().Attr<float>("scale").Attr<bool>("causal"));

}  // namespace te
