// The words and buffers that the casts and the GEMMs' epilogues share.
#pragma once

#include "call.h"

namespace te {

inline Activation ChooseActivation(Call& call, Word activation) {
  return call.Choose<Activation>("activation", activation,
                                 {{"gelu", Activation::kGelu},
                                  {"gelu_erf", Activation::kGeluErf},
                                  {"quick_gelu", Activation::kQuickGelu},
                                  {"silu", Activation::kSilu},
                                  {"relu", Activation::kRelu},
                                  {"squared_relu", Activation::kSquaredRelu},
                                  {"maximum", Activation::kMaximum}});
}

// E2M1 elements are stored as E4M3. Their scale format tells them apart.
inline bool IsE5M2(Call& call, Word format) {
  return call.Choose<bool>("format", format, {{"float8_e4m3fn", false}, {"float8_e5m2", true}});
}

inline Passes ChoosePasses(Call& call, Word passes) {
  return call.Choose<Passes>(
      "passes", passes,
      {{"all", Passes::kAll}, {"until_repair", Passes::kUntilRepair}, {"repair", Passes::kRepair}});
}

// The buffers "name.value". A repair on its own is given the first pass's layouts, to write over.
inline CastTarget ReadTarget(Call& call, cudaStream_t stream, size_t value, Passes passes) {
  const auto floats = [&](Word name) { return Data<float>(call.Optional(name, value)); };
  const auto layout = [&](const std::string& name) {
    const Buffer result = call.Optional(name, value);
    if (passes == Passes::kRepair && Data(result)) {
      call.Require(!CopyUnlessAliased(call.Required("guessed_" + name, value), result, stream),
                   "a layout could not be copied for its repair");
    }
    return Data<uint8_t>(result);
  };
  const Buffer measured = call.Optional("measured", value);
  const Buffer slots = Data(measured) ? measured : call.Optional("partial_amax", value);
  const CastTarget target = {
      .stored_scale = floats("stored_scale"),
      .partial_amax = Data<float>(slots),
      .seen = floats("seen"),
      .rowwise = layout("rowwise"),
      .columnwise = layout("columnwise"),
      .scale_inv = floats("scale_inv"),
      .amax = floats("amax"),
      .partial_sums = floats("partial_sums"),
      .column_sum = floats("column_sum"),
  };
  const bool stored_guess = target.seen && target.stored_scale;
  call.Require(stored_guess || slots.size_bytes() == kAmaxSlots * sizeof(float),
               "partial amaxes are 1024 floats");
  call.Require(!target.seen || (target.scale_inv && !Data(measured)),
               "only a cast that is not measured makes a guess");
  call.Require(passes == Passes::kAll || stored_guess, "only a stored guess is repaired apart");
  return target;
}

}  // namespace te
