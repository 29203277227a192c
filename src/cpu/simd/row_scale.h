#pragma once

#include <limits>

namespace onepass::cpu {

/// What a row's codes are multiplied by to restore it, and what its values are to make the codes.
struct RowScale {
  float scale;
  float multiplier;  ///< 0 makes every code 0
};

/// For a row whose largest magnitude is `peak`, in a format whose largest code is `largest`.
inline RowScale row_scale(double peak, double largest) {
  if (!(peak <= std::numeric_limits<float>::max())) {
    return {std::numeric_limits<float>::quiet_NaN(), 0};
  }
  if (peak < 1e-30) return {0, 0};
  return {static_cast<float>(peak / largest), static_cast<float>(largest / peak)};
}

}  // namespace onepass::cpu
