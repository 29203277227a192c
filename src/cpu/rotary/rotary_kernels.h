#pragma once

// The rotary embedding of some rows: the heads of one token, or one head of some tokens. `extent`
// has their rotated columns, cos and sin a float32 for each, and `to` may be exactly `from`.

#include <cstdint>

#include "cpu/simd/operand.h"

namespace onepass::cpu {

/// Column i turns together with column i + extent.columns / 2.
void rotate_halves(const Operand& from, const Operand& to, Extent extent, const Operand& cos,
                   const Operand& sin);

/// Column 2i turns together with column 2i + 1.
void rotate_neighbours(const Operand& from, const Operand& to, Extent extent, const Operand& cos,
                       const Operand& sin);

}  // namespace onepass::cpu
