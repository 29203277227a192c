#pragma once

// What rotary's driver takes from its checks.

#include <cstdint>

#include "base/checker.h"
#include "onepass/rotary.h"

namespace onepass {

inline constexpr Checker kRotary("rotary");

/// Any size may be kUnknown.
struct RotaryShape {
  bool packed;
  std::int64_t sequences;
  std::int64_t tokens;  ///< in all when packed, and else in each sequence
  std::int64_t heads;
  std::int64_t depth;  ///< the head size
  std::int64_t rotated;
};

RotaryShape check_rotary(const RotaryInputs& in, const RotaryOptions& options);

/// Checks the values of lengths and positions, where they have data.
void check_rotary_positions(const RotaryInputs& in, const RotaryShape& shape);

}  // namespace onepass
