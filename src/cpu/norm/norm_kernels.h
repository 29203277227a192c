#pragma once

// The kernels of the four row norms. Each works on one tile, under FloatMode.

#include "cpu/rows/row_kernels.h"

namespace onepass::cpu {

struct NormOperands {
  SumOperands x;
  AffineOperands affine;
  Operand y;
};

/// y = normalized(x) * (gamma + gamma_offset) + beta
void normalize(const NormOperands& operands, Extent extent, RowStates states);

/// Measures and writes whole rows. All is float32, there is a gamma, a beta exactly if the norm is
/// centered, and nothing else.
void normalize_plainly(const NormOperands& operands, double epsilon, Extent extent);

/// The tables are float32 rows, padded to whole chunks, or null.
struct NormGradientOperands {
  Operand dy;
  Operand x1;
  Operand x2;
  Operand dsum;
  Operand dx;
  const float* gamma;
  const float* bias;
  float* dgamma;  ///< These three are added to.
  float* dbeta;
  float* dbias;
  float* row;  ///< scratch
  bool is_rms;
  double epsilon;
  float gamma_offset;
};

/// The backward pass of any row norm, on whole rows.
void norm_gradient(const NormGradientOperands& operands, Extent extent);

}  // namespace onepass::cpu
