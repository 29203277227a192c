#pragma once

#include "base/checker.h"
#include "onepass/norm.h"

namespace onepass {

inline constexpr Checker kLayerNorm("layer_norm");
inline constexpr Checker kRmsNorm("rms_norm");
inline constexpr Checker kAddLayerNorm("add_layer_norm");
inline constexpr Checker kAddRmsNorm("add_rms_norm");

}  // namespace onepass
