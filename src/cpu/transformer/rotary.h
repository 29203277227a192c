#pragma once

// The rotary embedding, as Llama has it: element i of a head turns together with element i + D / 2.

#include <cstdint>

#include "cpu/simd/operand.h"

namespace onepass::cpu {

/// In place, for one token. `extent` is its heads by D, and cos and sin hold D floats each.
void rotate_halves(const Operand& heads, Extent extent, const float* cos, const float* sin);

}  // namespace onepass::cpu
