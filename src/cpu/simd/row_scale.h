#pragma once

#include <limits>

namespace onepass::cpu {

/// The factors that restore a quantized row, and that quantize it.
struct RowScale {
  float scale;
  float multiplier;  ///< 0 makes every quantized value 0
};

/// For a row whose largest magnitude is `absmax`, in a format whose largest quantized value is
/// `largest`.
inline RowScale row_scale(double absmax, double largest) {
  if (!(absmax <= std::numeric_limits<float>::max())) {
    return {std::numeric_limits<float>::quiet_NaN(), 0};
  }
  if (absmax < 1e-30) return {0, 0};
  return {static_cast<float>(absmax / largest), static_cast<float>(largest / absmax)};
}

}  // namespace onepass::cpu
