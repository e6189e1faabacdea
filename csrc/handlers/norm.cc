// Handlers for LayerNorm and RMSNorm.

#include "handlers.h"

namespace te {
namespace {

bool Fits(const Buffer& x) {
  return IsFloat(x) && IsMatrix(x, 8) && x.dimensions()[1] <= kMaxNormWidth;
}

ffi::Error Misfit() {
  return Invalid("a norm takes a float matrix whose width is a multiple of 8, up to " +
                 std::to_string(kMaxNormWidth));
}

ffi::Error NormForward(cudaStream_t stream, Buffer x, Buffer gamma, Buffer beta, Output mean,
                       Output rstd, Output y, Output partial_amax, float epsilon,
                       int32_t round_to) {
  if (!Fits(x)) return Misfit();
  const NormForwardArgs args = {
      .dtype = TypeOf(x),
      .round_to = static_cast<DType>(round_to),
      .rows = x.dimensions()[0],
      .cols = x.dimensions()[1],
      .epsilon = epsilon,
      .x = Data(x),
      .gamma = Data<float>(gamma),
      .beta = Data<float>(beta),
      .mean = Data<float>(*mean),
      .rstd = Data<float>(*rstd),
      .y = Data(*y),
      .partial_amax = Data<float>(*partial_amax),
  };
  return Checked("norm forward", LaunchNormForward(args, stream));
}

ffi::Error NormBackward(cudaStream_t stream, Buffer dy, Buffer x, Buffer residual_grad, Buffer mean,
                        Buffer rstd, Buffer gamma, Output dx, Output dgamma, Output dbeta,
                        Output partial_sums) {
  if (!Fits(x)) return Misfit();
  const NormBackwardArgs args = {
      .dtype = TypeOf(x),
      .rows = x.dimensions()[0],
      .cols = x.dimensions()[1],
      .dy = Data(dy),
      .x = Data(x),
      .residual_grad = Data(residual_grad),
      .mean = Data<float>(mean),
      .rstd = Data<float>(rstd),
      .gamma = Data<float>(gamma),
      .dx = Data(*dx),
      .dgamma = Data<float>(*dgamma),
      .dbeta = Data<float>(*dbeta),
      .partial_sums = Data<float>(*partial_sums),
      .partial_rows = partial_sums->dimensions()[1],
  };
  return Checked("norm backward", LaunchNormBackward(args, stream));
}

}  // namespace

TE_DEFINE_HANDLER(kNormForward, NormForward,
                  ffi::Ffi::Bind()
                      .Ctx<Stream>()
                      .Arg<Buffer>()
                      .Arg<Buffer>()
                      .Arg<Buffer>()
                      .Ret<Buffer>()
                      .Ret<Buffer>()
                      .Ret<Buffer>()
                      .Ret<Buffer>()
                      .Attr<float>("epsilon")
                      .Attr<int32_t>("round_to"));

TE_DEFINE_HANDLER(kNormBackward, NormBackward,
                  ffi::Ffi::Bind()
                      .Ctx<Stream>()
                      .Arg<Buffer>()
                      .Arg<Buffer>()
                      .Arg<Buffer>()
                      .Arg<Buffer>()
                      .Arg<Buffer>()
                      .Arg<Buffer>()
                      .Ret<Buffer>()
                      .Ret<Buffer>()
                      .Ret<Buffer>()
                      .Ret<Buffer>());

}  // namespace te
