#pragma once

// The kernel of the four row norms. It works on one tile, under FloatMode.

#include "cpu/rows/row_kernels.h"

namespace onepass::cpu {

struct NormOperands {
  SumOperands x;
  AffineOperands affine;
  Operand y;
};

/// y = normalized(x) * (gamma + gamma_offset) + beta
void normalize(const NormOperands& operands, Extent extent, RowStates states);

}  // namespace onepass::cpu
