// Handlers for the kernels that read a source: the casts, and the activations on their own.

#include "handlers.h"

namespace te {
namespace {

// Operands: three matrices, then mean, rstd, gamma, beta and keep.
constexpr size_t kSourceOperands = kMaxInputs + 5;
// Results of each output: rowwise, columnwise, scale_inv, amax, column_sum and two scratch buffers.
constexpr size_t kTargetResults = 7;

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
      .keep = Data<uint8_t>(Operand(operands, kMaxInputs + 4)),
  };
}

size_t OutputsOf(const Source& source) { return source.prologue == Prologue::kGatedGrad ? 2 : 1; }

// After the source come, for each output, its stored scale and its partial amaxes if measured.
ffi::Error Cast(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                int32_t prologue, int32_t activation, int32_t round_to, bool power_of_two) {
  auto source = ReadSource(operands, prologue, activation, round_to);
  if (!source.has_value()) return source.error();
  const size_t outputs = OutputsOf(*source);
  if (operands.size() != kSourceOperands + 2 * outputs ||
      results.size() != kTargetResults * outputs) {
    return Invalid("the cast's buffers do not match its prologue");
  }

  const auto measured = [&](size_t o) {
    return Data<float>(Operand(operands, kSourceOperands + 2 * o + 1));
  };
  CastArgs args = {
      .source = *source,
      .columnwise_pitch = (source->rows + 15) / 16 * 16,
      .e5m2 = Result(results, 0).element_type() == ffi::F8E5M2,
      .power_of_two = power_of_two,
      .measured = measured(0) != nullptr,
  };
  for (size_t o = 0; o < outputs; ++o) {
    const auto result = [&](size_t i) { return Result(results, o * kTargetResults + i); };
    args.targets[o] = {
        .stored_scale = Data<float>(Operand(operands, kSourceOperands + 2 * o)),
        .partial_amax = measured(o) ? measured(o) : Data<float>(result(5)),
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

// After the source come, for each output, its key and the amax of each layout. The results of each
// are data, scales and amax for both layouts, the column sums and a scratch buffer.
ffi::Error BlockCast(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                     int32_t prologue, int32_t activation, int32_t round_to, int32_t length,
                     bool square, int32_t scale_format, bool power_of_two, bool hadamard,
                     bool stochastic, bool measure) {
  constexpr size_t kOperands = 3, kResults = 8;
  auto source = ReadSource(operands, prologue, activation, round_to);
  if (!source.has_value()) return source.error();
  const size_t outputs = OutputsOf(*source);
  if (operands.size() != kSourceOperands + kOperands * outputs ||
      results.size() != kResults * outputs) {
    return Invalid("the block cast's buffers do not match its prologue");
  }
  if (length != 16 && length != 128 && (square || (length != 0 && length != 32))) {
    return Invalid("there is no kernel for blocks of length " + std::to_string(length));
  }

  BlockCastArgs args = {
      .source = *source,
      .rule = {length, square, static_cast<ScaleFormat>(scale_format),
               Result(results, 0).element_type() == ffi::F8E5M2, power_of_two, hadamard,
               stochastic},
      .columnwise_pitch = (source->rows + 15) / 16 * 16,
      .measure = measure,
  };
  for (size_t o = 0; o < outputs; ++o) {
    const auto operand = [&](size_t i) {
      return Operand(operands, kSourceOperands + o * kOperands + i);
    };
    const auto result = [&](size_t i) { return Result(results, o * kResults + i); };
    const auto layout = [&](size_t i) {
      return BlockLayout{Data<uint8_t>(result(3 * i)), Data(result(3 * i + 1)),
                         Data<float>(measure ? result(3 * i + 2) : operand(1 + i))};
    };
    args.targets[o] = {
        .rowwise = layout(0),
        .columnwise = layout(1),
        .key = Data<uint32_t>(operand(0)),
        .partial_sums = Data<float>(result(7)),
        .column_sum = Data<float>(result(6)),
    };
  }
  return Checked("block cast", LaunchBlockCast(args, stream));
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
TE_DEFINE_HANDLER(kBlockCast, BlockCast,
                  BindSource()
                      .Attr<int32_t>("length")
                      .Attr<bool>("square")
                      .Attr<int32_t>("scale_format")
                      .Attr<bool>("power_of_two")
                      .Attr<bool>("hadamard")
                      .Attr<bool>("stochastic")
                      .Attr<bool>("measure"));
TE_DEFINE_HANDLER(kActivation, Activate, BindSource());

}  // namespace te
