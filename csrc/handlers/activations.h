// The words for activations and FP8 formats, which the casts and the GEMMs' epilogues share.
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

}  // namespace te
