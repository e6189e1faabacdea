// The handler for softmax, and with a cotangent for its gradient.

#include "handlers.h"

namespace te {
namespace {

ffi::Error Softmax(cudaStream_t stream, Buffer input, Buffer mask, Buffer cotangent, Output output,
                   float scale, bool causal) {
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
      .cotangent = Data(cotangent),
      .mask = Data<uint8_t>(mask),
      .output = Data(*output),
  };
  return Checked("softmax", LaunchSoftmax(args, stream));
}

}  // namespace

TE_DEFINE_HANDLER(kSoftmax, Softmax,
                  ffi::Ffi::Bind()
                      .Ctx<Stream>()
                      .Arg<Buffer>()
                      .Arg<Buffer>()
                      .Arg<Buffer>()
                      .Ret<Buffer>()
                      .Attr<float>("scale")
                      .Attr<bool>("causal"));

}  // namespace te
