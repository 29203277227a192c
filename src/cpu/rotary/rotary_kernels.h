#pragma once

// The rotary embedding of one token. `extent` is its heads by their rotated columns, cos and sin
// hold a float for each such column, and `to` may be exactly `from`.

#include <cstdint>

#include "cpu/simd/operand.h"

namespace onepass::cpu {

/// Column i turns together with column i + extent.columns / 2.
void rotate_halves(const Operand& from, const Operand& to, Extent extent, const float* cos,
                   const float* sin);

/// Column 2i turns together with column 2i + 1.
void rotate_neighbours(const Operand& from, const Operand& to, Extent extent, const float* cos,
                       const float* sin);

}  // namespace onepass::cpu
