// The handler for the statistics of each token's logits.

#include "call.h"

namespace te {
namespace {

ffi::Error LogitStatistics(cudaStream_t stream, ffi::RemainingArgs operands,
                           ffi::RemainingRets results, Word buffers, float scale, float cap) {
  Call call(stream, buffers, operands, results);
  const Buffer products = call.Required("products");
  if (!IsFloat(products) || !IsMatrix(products, 8)) {
    return Invalid("logits are a float matrix whose width is a multiple of 8");
  }
  const LogitStatisticsArgs args = {
      .dtype = TypeOf(products),
      .rows = products.dimensions()[0],
      .cols = products.dimensions()[1],
      .squash = {scale, cap},
      .products = Data(products),
      .labels = Data<int32_t>(call.Required("labels")),
      .words = Data<int32_t>(call.Required("words")),
      .peak = Data<float>(call.Required("peak")),
      .total = Data<float>(call.Required("total")),
      .picked = Data<float>(call.Required("picked")),
      .sum = Data<float>(call.Required("sum")),
      .argmax = Data<int32_t>(call.Required("argmax")),
  };
  if (const ffi::Error mistake = call.Check(); mistake.failure()) return mistake;
  return Checked("logit statistics", LaunchLogitStatistics(args, stream));
}

}  // namespace

TE_DEFINE_HANDLER(kLogitStatistics, LogitStatistics,
                  BindCall().Attr<float>("scale").Attr<float>("cap"));

}  // namespace te
