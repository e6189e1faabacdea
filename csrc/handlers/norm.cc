// Handlers for LayerNorm and RMSNorm.

#include "call.h"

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
  Call call(buffers, operands, results);
  const Buffer x = call.Required("x");
  if (!Fits(x)) return Misfit();
  const NormForwardArgs args = {
      .dtype = TypeOf(x),
      .round_to = call.ChooseFloat("round_to", round_to),
      .rows = x.dimensions()[0],
      .cols = x.dimensions()[1],
      .epsilon = epsilon,
      .x = Data(x),
      .gamma = Data<float>(call.Optional("gamma")),
      .beta = Data<float>(call.Optional("beta")),
      .mean = Data<float>(call.Optional("mean")),
      .rstd = Data<float>(call.Required("rstd")),
      .y = Data(call.Optional("y")),
      .partial_amax = Data<float>(call.Optional("partial_amax")),
  };
  if (const ffi::Error mistake = call.Check(); mistake.failure()) return mistake;
  return Checked("norm forward", LaunchNormForward(args, stream));
}

ffi::Error NormBackward(cudaStream_t stream, ffi::RemainingArgs operands,
                        ffi::RemainingRets results, Word buffers) {
  Call call(buffers, operands, results);
  const Buffer x = call.Required("x"), partial_sums = call.Required("partial_sums");
  if (!Fits(x) || partial_sums.dimensions().size() != 3) return Misfit();
  const NormBackwardArgs args = {
      .dtype = TypeOf(x),
      .rows = x.dimensions()[0],
      .cols = x.dimensions()[1],
      .dy = Data(call.Required("dy")),
      .x = Data(x),
      .residual_grad = Data(call.Optional("residual_grad")),
      .mean = Data<float>(call.Optional("mean")),
      .rstd = Data<float>(call.Required("rstd")),
      .gamma = Data<float>(call.Optional("gamma")),
      .dx = Data(call.Required("dx")),
      .dgamma = Data<float>(call.Optional("dgamma")),
      .dbeta = Data<float>(call.Optional("dbeta")),
      .partial_sums = Data<float>(partial_sums),
      .partial_rows = partial_sums.dimensions()[1],
  };
  if (const ffi::Error mistake = call.Check(); mistake.failure()) return mistake;
  return Checked("norm backward", LaunchNormBackward(args, stream));
}

}  // namespace

TE_DEFINE_HANDLER(kNormForward, NormForward,
                  BindCall().Attr<float>("epsilon").Attr<Word>("round_to"));
TE_DEFINE_HANDLER(kNormBackward, NormBackward, BindCall());

}  // namespace te
