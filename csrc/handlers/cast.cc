// Handlers for the kernels that read a source: the cast, and the activations on their own.

#include "handlers.h"

namespace te {
namespace {

// Operands: three matrices, then mean, rstd, gamma and beta.
constexpr size_t kSourceOperands = kMaxInputs + 4;
// Results of each output: rowwise, columnwise, scale_inv, amax, column_sum and two scratch buffers.
constexpr size_t kTargetResults = 7;

Buffer Operand(ffi::RemainingArgs& operands, size_t i) { return *operands.get<Buffer>(i); }
Buffer Result(ffi::RemainingRets& results, size_t i) { return **results.get<Buffer>(i); }

ffi::ErrorOr<Source> ReadSource(ffi::RemainingArgs& operands, int32_t prologue, int32_t activation,
                                int32_t round_to) {
  if (operands.size() < kSourceOperands) return ffi::Unexpected(Invalid("too few operands"));
  const Buffer x = Operand(operands, 0);
  if (!IsFloat(x) || !IsMatrix(x, 8)) {
    return ffi::Unexpected(Invalid("a source is a float matrix whose width is a multiple of 8"));
  }
  const auto vector = [&](size_t i) { return Data<float>(Operand(operands, kMaxInputs + i)); };
  return Source{
      .prologue = static_cast<Prologue>(prologue),
      .activation = static_cast<Activation>(activation),
      .dtype = TypeOf(x),
      .round_to = static_cast<DType>(round_to),
      .rows = x.dimensions()[0],
      .cols = x.dimensions()[1],
      .inputs = {Data(x), Data(Operand(operands, 1)), Data(Operand(operands, 2))},
      .mean = vector(0),
      .rstd = vector(1),
      .gamma = vector(2),
      .beta = vector(3),
  };
}

size_t OutputsOf(const Source& source) { return source.prologue == Prologue::kGatedGrad ? 2 : 1; }

// After the source come its partial amaxes, if measured already, and each output's stored scale.
ffi::Error Cast(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                int32_t prologue, int32_t activation, int32_t round_to, bool power_of_two) {
  auto source = ReadSource(operands, prologue, activation, round_to);
  if (!source.has_value()) return source.error();
  const size_t outputs = OutputsOf(*source);
  if (operands.size() != kSourceOperands + 1 + outputs ||
      results.size() != kTargetResults * outputs) {
    return Invalid("the cast's buffers do not match its prologue");
  }

  float* measured = Data<float>(Operand(operands, kSourceOperands));
  CastArgs args = {
      .source = *source,
      .columnwise_pitch = (source->rows + 15) / 16 * 16,
      .e5m2 = Result(results, 0).element_type() == ffi::F8E5M2,
      .power_of_two = power_of_two,
      .measured = measured != nullptr,
  };
  for (size_t o = 0; o < outputs; ++o) {
    const auto result = [&](size_t i) { return Result(results, o * kTargetResults + i); };
    args.targets[o] = {
        .stored_scale = Data<float>(Operand(operands, kSourceOperands + 1 + o)),
        .partial_amax = measured ? measured : Data<float>(result(5)),
        .rowwise = Data<uint8_t>(result(0)),
        .columnwise = Data<uint8_t>(result(1)),
        .scale_inv = Data<float>(result(2)),
        .amax = Data<float>(result(3)),
        .partial_sums = Data<float>(result(6)),
        .column_sum = Data<float>(result(4)),
    };
  }
  return Checked("cast", LaunchCast(args, stream));
}

ffi::Error Activate(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                    int32_t prologue, int32_t activation, int32_t round_to) {
  auto source = ReadSource(operands, prologue, activation, round_to);
  if (!source.has_value()) return source.error();
  if (results.size() != OutputsOf(*source)) return Invalid("wrong number of activation results");
  void* outputs[kMaxOutputs] = {};
  for (size_t o = 0; o < results.size(); ++o) outputs[o] = Data(Result(results, o));
  return Checked("activation", LaunchActivation(*source, outputs, stream));
}

auto BindSource() {
  return ffi::Ffi::Bind()
      .Ctx<Stream>()
      .RemainingArgs()
      .RemainingRets()
      .Attr<int32_t>("prologue")
      .Attr<int32_t>("activation")
      .Attr<int32_t>("round_to");
}

}  // namespace

TE_DEFINE_HANDLER(kCast, Cast, BindSource().Attr<bool>("power_of_two"));
TE_DEFINE_HANDLER(kActivation, Activate, BindSource());

}  // namespace te
