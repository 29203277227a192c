#pragma once

// The kernels that row operators share. Each works on one tile, under FloatMode, with the active
// instruction set's code. Arrays of partials have one entry for each row of the tile.

#include <cstdint>

#include "cpu/rows/row_states.h"
#include "cpu/simd/operand.h"

namespace onepass::cpu {

/// x = x1 + x2 + bias. x2 is optional, and bias needs it. The output `sum`, if present, gets x:
/// while the tile is first measured if it can stream, else while the other outputs are written.
struct SumOperands {
  Operand x1;
  Operand x2;
  Operand bias;
  Operand sum;
  const float* row_bias = nullptr;  ///< one more term, the same throughout each row
};

/// Fills in the moments of x, about its mean or about zero.
void measure_moments(const SumOperands& x, bool centered, Extent extent, RowPartial* partials);

/// Fills in the complete states of a tile that holds whole rows.
void finalize_norms(const SumOperands& x, bool centered, double epsilon, Extent extent,
                    RowStates states);

/// The moments of a row of the tile whose values are tiny, huge, constant or not finite.
Moments careful_moments(const SumOperands& x, bool centered, Extent extent, std::int64_t row);

struct AffineOperands {
  Operand gamma;
  Operand beta;
  float gamma_offset;
};

}  // namespace onepass::cpu
