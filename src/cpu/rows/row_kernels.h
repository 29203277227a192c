#pragma once

// The kernels of the row operators. Each works on one tile, under FloatMode, with the active
// target's code. Arrays of partials have one entry for each row of the tile.

#include <array>

#include "cpu/rows/row_states.h"
#include "cpu/simd/operand.h"
#include "onepass/activation.h"
#include "onepass/quant.h"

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
void settle_norms(const SumOperands& x, bool centered, double epsilon, Extent extent,
                  RowStates states);

/// The moments of a row of the tile whose values are tiny, huge, constant or not finite.
Moments careful_moments(const SumOperands& x, bool centered, Extent extent, std::int64_t row);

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
void normalize(const NormOperands& operands, Extent extent, RowStates states);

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

/// Fills in the peaks of v.
void measure_peaks(const QuantOperands& operands, Extent extent, RowStates states,
                   RowPartial* partials);

struct QuantLimits {
  double epsilon;
  double largest;  ///< Q
  double min_scale;
};

/// Fills in the states of a tile that holds whole rows. Extreme rows are left incomplete; returns
/// whether there are none.
bool settle_scales(const QuantOperands& operands, const QuantLimits& limits, Extent extent,
                   RowStates states);

/// codes[k] = round(v[k] * multipliers[k]), and whichever float outputs are present.
void quantize(const QuantOperands& operands, Extent extent, RowStates states);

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
  Operand residual{};
};

/// y = activation(gate + gate_bias) * (up + up_bias)
void gate(const GateOperands& operands, Extent extent);

/// The same plus the residual, for rows in the cache. Any term but `gate` may be absent.
void epilogue(const GateOperands& operands, Extent extent);

struct RotationOperands {
  Operand x;
  Operand shift;   ///< optional
  Operand smooth;  ///< optional
  bool rotate;
};

/// Writes (x + shift) * smooth for one row, rotated if asked, and returns its absolute maximum.
/// Every target gives the same bits.
float smooth_and_rotate(const RotationOperands& operands, std::int64_t columns, float* to);

}  // namespace onepass::cpu
