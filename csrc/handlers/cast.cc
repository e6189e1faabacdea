// Handlers for the kernels that read a source: the casts, and the activations on their own.

#include <cmath>

#include "activations.h"
#include "call.h"
#include "examples.h"

namespace te {
namespace {

using Numbers = ffi::Span<const float>;

Source ReadSource(Call& call, Word prologue, Word activation, Word round_to, Numbers clamps,
                  bool may_gather = false) {
  const Buffer x = call.Required("x");
  const bool fits = IsFloat(x) && IsMatrix(x, 8);
  call.Require(fits, "a source is a float matrix whose width is a multiple of 8");
  Source source = {
      .prologue = call.Choose<Prologue>("prologue", prologue,
                                        {{"none", Prologue::kNone},
                                         {"norm", Prologue::kNorm},
                                         {"gate_grad", Prologue::kGateGrad},
                                         {"logits_grad", Prologue::kLogitsGrad},
                                         {"activation", Prologue::kActivation},
                                         {"gated", Prologue::kGated},
                                         {"activation_grad", Prologue::kActivationGrad},
                                         {"gated_grad", Prologue::kGatedGrad}}),
      .dtype = TypeOf(x),
      .round_to = call.ChooseFloat("round_to", round_to),
      .rows = fits ? x.dimensions()[0] : 0,
      .cols = fits ? x.dimensions()[1] : 0,
      .inputs = {Data(x)},
  };
  const Prologue kind = source.prologue;
  if (kind == Prologue::kNone) {
    source.keep = Data<uint8_t>(call.Optional("keep"));
  } else if (kind == Prologue::kNorm) {
    source.mean = Data<float>(call.Optional("mean"));
    source.rstd = Data<float>(call.Required("rstd"));
    const Buffer gamma = call.Optional("gamma"), beta = call.Optional("beta");
    source.gamma = Data<float>(gamma);
    source.beta = Data<float>(beta);
    source.example_rows = ExampleRows(call, source.rows, source.cols, {gamma, beta});
    if (source.example_rows % kCastTile) source.prologue = Prologue::kModulatedNorm;
  } else if (kind == Prologue::kGateGrad) {
    const Buffer gate = call.Required("gate"), branch = call.Optional("branch");
    source.gate = Data<float>(gate);
    source.example_rows = ExampleRows(call, source.rows, source.cols, {gate});
    source.gate_grad = Data<float>(call.Optional("gate_grad", 0));
    // The kernel always reads two inputs. Reading x twice costs no more memory traffic.
    source.inputs[1] = Data(source.gate_grad ? branch : x);
    const bool whole_tiles = source.rows % kCastTile == 0 && source.example_rows % kCastTile == 0;
    call.Require(!source.gate_grad || (whole_tiles && IsLike(branch, x)),
                 "a gate's gradient needs a branch like x, and examples that are whole tiles");
  } else if (kind == Prologue::kLogitsGrad) {
    source.terms = Data<float>(call.Required("terms"));
    source.labels = Data<int32_t>(call.Required("labels"));
    source.words = Data<int32_t>(call.Required("words"));
    source.squash = Data<Squash>(call.Required("squash"));
  } else {
    source.activation = ChooseActivation(call, activation);
    int next = 1;
    if (kind == Prologue::kGated || kind == Prologue::kGatedGrad) {
      source.inputs[next++] = Data(call.Required("linear"));
    }
    if (kind == Prologue::kActivationGrad || kind == Prologue::kGatedGrad) {
      source.inputs[next++] = Data(call.Required("cotangent"));
      source.factor_grad = Data<float>(call.Optional("factor_grad", 0));
    }
    call.Require(clamps.size() == 4, "clamps are four numbers");
    if (clamps.size() == 4) source.clamps = {clamps[0], clamps[1], clamps[2], clamps[3]};
    const auto [x_max, low, high, offset] = source.clamps;
    source.clamped = x_max != INFINITY || low != -INFINITY || high != INFINITY || offset != 0;
    source.factor = Data<float>(call.Optional("factor"));
    call.Require(source.factor || !source.factor_grad, "there is no factor to differentiate by");
  }
  if (may_gather && (source.index = Data<int32_t>(call.Optional("index")))) {
    source.rows = call.Required("index").element_count();
    call.Require(!source.rstd && !source.gate && !source.factor_grad,
                 "that source cannot be gathered");
  }
  call.Require(!IsForExperts(source) || source.dtype == DType::kBF16,
               "clamps, factors and gathers are for bfloat16 sources");
  return source;
}

// The gradient of a gated activation is two matrices, and each has its own numbered buffers.
size_t OutputsOf(const Source& source) { return source.prologue == Prologue::kGatedGrad ? 2 : 1; }

int64_t ColumnwisePitch(const Source& source) { return (source.rows + 15) / 16 * 16; }

ffi::Error Cast(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                Word buffers, Word prologue, Word activation, Word round_to, Numbers clamps,
                Word format, bool power_of_two, float least, Word passes) {
  Call call(stream, buffers, operands, results);
  const Source source = ReadSource(call, prologue, activation, round_to, clamps);
  CastArgs args = {
      .source = source,
      .columnwise_pitch = ColumnwisePitch(source),
      .rule = {IsE5M2(call, format), power_of_two, least},
      .measured = Data(call.Optional("measured", 0)) != nullptr,
      .passes = ChoosePasses(call, passes),
  };
  for (size_t o = 0; o < OutputsOf(source); ++o) {
    args.targets[o] = ReadTarget(call, stream, o, args.passes);
  }
  if (const ffi::Error mistake = call.Check(); mistake.failure()) return mistake;
  return Checked("cast", LaunchCast(args, stream));
}

ffi::Error TokenCast(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                     Word buffers, Word prologue, Word activation, Word round_to, Numbers clamps,
                     bool sampled) {
  Call call(stream, buffers, operands, results);
  const TokenCastArgs args = {
      .source = ReadSource(call, prologue, activation, round_to, clamps),
      .sampled = sampled,
      .measured = Data<float>(call.Optional("measured", 0)),
      .amax = Data<float>(call.Optional("amax", 0)),
      .data = Data<uint8_t>(call.Optional("data", 0)),
      .scale_inv = Data<float>(call.Optional("scale_inv", 0)),
  };
  const Prologue kind = args.source.prologue;
  call.Require(kind == Prologue::kNone || kind == Prologue::kActivation || kind == Prologue::kGated,
               "no cast by token computes that source");
  call.Require(args.amax || (args.data && args.scale_inv), "rows are measured or cast");
  if (const ffi::Error mistake = call.Check(); mistake.failure()) return mistake;
  return Checked("cast by token", LaunchTokenCast(args, stream));
}

// Each layout's amax is a result when measuring, and an operand when casting.
ffi::Error BlockCast(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                     Word buffers, Word prologue, Word activation, Word round_to, Numbers clamps,
                     Word format, int32_t length, bool square, Word scale_format, bool power_of_two,
                     bool hadamard, bool stochastic, bool measure) {
  Call call(stream, buffers, operands, results);
  const Source source = ReadSource(call, prologue, activation, round_to, clamps, true);
  call.Require(source.prologue != Prologue::kLogitsGrad, "no block cast computes that source");
  call.Require(length == 16 || length == 128 || (!square && (length == 0 || length == 32)),
               "there is no kernel for blocks of that length");
  const auto scales = call.Choose<ScaleFormat>("scale_format", scale_format,
                                               {{"float32", ScaleFormat::kF32},
                                                {"float8_e8m0fnu", ScaleFormat::kE8M0},
                                                {"float8_e4m3fn", ScaleFormat::kE4M3}});
  BlockCastArgs args = {
      .source = source,
      .rule = {length, square, scales, IsE5M2(call, format), power_of_two, hadamard, stochastic},
      .columnwise_pitch = ColumnwisePitch(source),
      .measure = measure,
  };
  for (size_t o = 0; o < OutputsOf(source); ++o) {
    const auto layout = [&](const std::string& name) {
      return BlockLayout{Data<uint8_t>(call.Optional(name, o)),
                         Data(call.Optional(name + "_scales", o)),
                         Data<float>(call.Optional(name + "_amax", o))};
    };
    args.targets[o] = {
        .rowwise = layout("rowwise"),
        .columnwise = layout("columnwise"),
        .key = Data<uint32_t>(call.Optional("key", o)),
        .partial_sums = Data<float>(call.Optional("partial_sums", o)),
        .column_sum = Data<float>(call.Optional("column_sum", o)),
    };
  }
  if (const ffi::Error mistake = call.Check(); mistake.failure()) return mistake;
  return Checked("block cast", LaunchBlockCast(args, stream));
}

ffi::Error Activate(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                    Word buffers, Word prologue, Word activation, Word round_to, Numbers clamps) {
  Call call(stream, buffers, operands, results);
  const Source source = ReadSource(call, prologue, activation, round_to, clamps);
  void* outputs[kMaxOutputs] = {};
  for (size_t o = 0; o < OutputsOf(source); ++o) outputs[o] = Data(call.Required("y", o));
  if (const ffi::Error mistake = call.Check(); mistake.failure()) return mistake;
  return Checked("activation", LaunchActivation(source, outputs, stream));
}

auto BindSource() {
  return BindCall()
      .Attr<Word>("prologue")
      .Attr<Word>("activation")
      .Attr<Word>("round_to")
      .Attr<Numbers>("clamps");
}

}  // namespace

TE_DEFINE_HANDLER(kCast, Cast,
                  BindSource()
                      .Attr<Word>("format")
                      .Attr<bool>("power_of_two")
                      .Attr<float>("least")
                      .Attr<Word>("passes"));
TE_DEFINE_HANDLER(kTokenCast, TokenCast, BindSource().Attr<bool>("sampled"));
TE_DEFINE_HANDLER(kBlockCast, BlockCast,
                  BindSource()
                      .Attr<Word>("format")
                      .Attr<int32_t>("length")
                      .Attr<bool>("square")
                      .Attr<Word>("scale_format")
                      .Attr<bool>("power_of_two")
                      .Attr<bool>("hadamard")
                      .Attr<bool>("stochastic")
                      .Attr<bool>("measure"));
TE_DEFINE_HANDLER(kActivation, Activate, BindSource());

}  // namespace te
