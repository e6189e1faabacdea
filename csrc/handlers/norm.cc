// Handlers for LayerNorm and RMSNorm.

#include "call.h"
#include "examples.h"

namespace te {
namespace {

bool Fits(const Buffer& x) {
  return IsFloat(x) && IsMatrix(x, 8) && x.dimensions()[1] <= kMaxNormWidth;
}

ffi::Error Misfit() {
  return Invalid("a norm takes a float matrix whose width is a multiple of 8, up to " +
                 std::to_string(kMaxNormWidth));
}

ffi::Error NormForward(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                       Word buffers, float epsilon, Word round_to) {
  Call call(stream, buffers, operands, results);
  const Buffer x = call.Required("x");
  if (!Fits(x)) return Misfit();
  const int64_t rows = x.dimensions()[0], cols = x.dimensions()[1];
  const Buffer gamma = call.Optional("gamma"), beta = call.Optional("beta");
  const Buffer residual = call.Optional("residual"), branch = call.Optional("branch");
  const Buffer gate = call.Optional("gate"), total = call.Optional("total");
  const NormForwardArgs args = {
      .dtype = TypeOf(x),
      .round_to = call.ChooseFloat("round_to", round_to),
      .rows = rows,
      .cols = cols,
      .epsilon = epsilon,
      .x = Data(x),
      .gamma = Data<float>(gamma),
      .beta = Data<float>(beta),
      .mean = Data<float>(call.Optional("mean")),
      .rstd = Data<float>(call.Required("rstd")),
      .y = Data(call.Optional("y")),
      .partial_amax = Data<float>(call.Optional("partial_amax")),
      .example_rows = ExampleRows(call, rows, cols, {gamma, beta}),
      .residual = Data(residual),
      .branch = Data(branch),
      .gate = Data<float>(gate),
      .gate_rows = ExampleRows(call, rows, cols, {gate}),
      .total = Data(total),
      .data = Data<uint8_t>(call.Optional("data")),
      .scale_inv = Data<float>(call.Optional("scale_inv")),
  };
  call.Require(!args.data || (args.scale_inv && !args.residual && !args.partial_amax),
               "a cast has its scales, and comes with no residual and no amax");
  call.Require(!args.residual || (IsLike(residual, x) && !args.branch && !args.partial_amax),
               "a residual is like x, and comes with no branch and no amax");
  call.Require(!(args.branch || args.gate || args.total) ||
                   (args.gate && IsLike(branch, x) && IsLike(total, x)),
               "a gated sum has a gate, and a branch and a total like x");
  if (const ffi::Error mistake = call.Check(); mistake.failure()) return mistake;
  return Checked("norm forward", LaunchNormForward(args, stream));
}

ffi::Error NormBackward(cudaStream_t stream, ffi::RemainingArgs operands,
                        ffi::RemainingRets results, Word buffers) {
  Call call(stream, buffers, operands, results);
  const Buffer x = call.Required("x"), partial_sums = call.Required("partial_sums");
  if (!Fits(x) || partial_sums.dimensions().size() != 4) return Misfit();
  const Buffer gamma = call.Optional("gamma"), dgamma = call.Optional("dgamma"),
               dbeta = call.Optional("dbeta");
  const int64_t rows = x.dimensions()[0], cols = x.dimensions()[1];
  const int64_t example_rows = ExampleRows(call, rows, cols, {gamma, dgamma, dbeta});
  const NormBackwardArgs args = {
      .dtype = TypeOf(x),
      .rows = rows,
      .cols = cols,
      .dy = Data(call.Required("dy")),
      .x = Data(x),
      .residual_grad = Data(call.Optional("residual_grad")),
      .mean = Data<float>(call.Optional("mean")),
      .rstd = Data<float>(call.Required("rstd")),
      .gamma = Data<float>(gamma),
      .dx = Data(call.Required("dx")),
      .dgamma = Data<float>(dgamma),
      .dbeta = Data<float>(dbeta),
      .partial_sums = Data<float>(partial_sums),
      .partial_rows = partial_sums.dimensions()[1],
      .examples = example_rows ? rows / example_rows : 1,
  };
  call.Require(partial_sums.dimensions()[2] == args.examples && args.partial_rows >= 8,
               "each example needs room for at least 8 rows of partial sums");
  if (const ffi::Error mistake = call.Check(); mistake.failure()) return mistake;
  return Checked("norm backward", LaunchNormBackward(args, stream));
}

}  // namespace

TE_DEFINE_HANDLER(kNormForward, NormForward,
                  BindCall().Attr<float>("epsilon").Attr<Word>("round_to"));
TE_DEFINE_HANDLER(kNormBackward, NormBackward, BindCall());

}  // namespace te
