// Handlers for the two ends of a language model: the logits' statistics and the table's gradient.

#include "call.h"

namespace te {
namespace {

ffi::Error LogitStatistics(cudaStream_t stream, ffi::RemainingArgs operands,
                           ffi::RemainingRets results, Word buffers, float scale, float cap) {
  Call call(buffers, operands, results);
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

ffi::Error EmbeddingGradient(cudaStream_t stream, ffi::RemainingArgs operands,
                             ffi::RemainingRets results, Word buffers) {
  Call call(buffers, operands, results);
  const Buffer rows = call.Required("rows"), table = call.Required("table");
  if (!IsFloat(rows) || !IsFloat(table) || !IsMatrix(rows, 8) || !IsMatrix(table, 8) ||
      rows.dimensions()[1] != table.dimensions()[1]) {
    return Invalid("a table and its rows are float matrices of one width, a multiple of 8");
  }
  call.Require(Data(call.Required("addend")) == Data(table), "the table must alias the addend");
  const EmbeddingGradientArgs args = {
      .dtype = TypeOf(rows),
      .table_dtype = TypeOf(table),
      .tokens = rows.dimensions()[0],
      .words = table.dimensions()[0],
      .cols = rows.dimensions()[1],
      .rows = Data(rows),
      .ids = Data<int32_t>(call.Required("ids")),
      .order = Data<int32_t>(call.Required("order")),
      .table = Data(table),
  };
  if (const ffi::Error mistake = call.Check(); mistake.failure()) return mistake;
  return Checked("embedding gradient", LaunchEmbeddingGradient(args, stream));
}

}  // namespace

TE_DEFINE_HANDLER(kLogitStatistics, LogitStatistics,
                  BindCall().Attr<float>("scale").Attr<float>("cap"));
TE_DEFINE_HANDLER(kEmbeddingGradient, EmbeddingGradient, BindCall());

}  // namespace te
