#pragma once

// The kernels of the row operators. Each works on one tile, under FloatMode, with the active
// target's code. Arrays of partials and states have one entry for each row of the tile.

#include <array>

#include "cpu/moments.h"
#include "cpu/operand.h"
#include "onepass/activation.h"
#include "onepass/quant.h"

namespace onepass::cpu {

/// What one pass learns about a row, or about a slice of it.
struct RowPartial {
  Moments moments;
  std::array<float, 2> peaks;  ///< the largest magnitude in each quantized branch, or NaN
};

/// What is known of a row once its partials are merged.
struct RowState {
  Normalizer norm;
  std::array<float, 2> multipliers;  ///< Q / peak; 0 makes every code 0
  std::array<float, 2> scalars;      ///< the row's own outputs: mean and variance, or the scales
  bool complete;                     ///< no further pass is needed
};

/// The complete state of a norm's row.
inline RowState norm_state(const Moments& moments, double epsilon) {
  return {.norm = normalizer_for(moments, epsilon),
          .multipliers = {},
          .scalars = {static_cast<float>(moments.mean), static_cast<float>(moments.variance())},
          .complete = true};
}

/// x = x1 + x2 + bias. x2 is optional, and bias needs it. The output `sum`, if present, gets x:
/// while the tile is first measured if it can stream, else while the other outputs are written.
struct SumOperands {
  Operand x1;
  Operand x2;
  Operand bias;
  Operand sum;
};

/// Fills in the moments of x, about its mean or about zero.
void measure_moments(const SumOperands& x, bool centered, Extent extent, RowPartial* partials);

struct AffineOperands {
  Operand gamma;
  Operand beta;
  float gamma_offset;
};

struct NormOperands {
  SumOperands x;
  AffineOperands affine;
  Operand y;
};

/// y = normalized(x) * (gamma + gamma_offset) + beta
void normalize(const NormOperands& operands, Extent extent, const RowState* states);

/// v[k] = (normalized(x) * (gamma + gamma_offset) + beta) * smooth[k]. Branch 0 is always on, and
/// branch 1 when it has codes.
struct QuantOperands {
  SumOperands x;
  AffineOperands affine;
  std::array<Operand, 2> smooth;
  QuantType type;
  std::array<Operand, 2> codes;
  Operand y_float32;
  Operand y;
};

/// Fills in the moments about zero and, in the same sweep, the peaks of x * gamma * smooth.
void measure_squares_and_peaks(const QuantOperands& operands, Extent extent, RowPartial* partials);

/// Fills in the peaks of v for the rows that are not complete.
void measure_peaks(const QuantOperands& operands, Extent extent, const RowState* states,
                   RowPartial* partials);

/// codes[k] = round(v[k] * multipliers[k]), and whichever float outputs are present.
void quantize(const QuantOperands& operands, Extent extent, const RowState* states);

struct DequantOperands {
  Operand codes;
  QuantType type;
  Operand scale;  ///< one float32 a row
  Operand x;
};

void dequantize(const DequantOperands& operands, Extent extent);

struct GateOperands {
  Operand gate;
  Operand gate_bias;
  Operand up;
  Operand up_bias;
  Activation activation;
  Operand y;
};

/// y = activation(gate + gate_bias) * (up + up_bias)
void gate(const GateOperands& operands, Extent extent);

}  // namespace onepass::cpu
