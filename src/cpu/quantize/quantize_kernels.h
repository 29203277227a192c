#pragma once

// The kernels of the quantizers. Each works on one tile, under FloatMode.

#include <array>
#include <cstdint>

#include "cpu/rows/row_kernels.h"
#include "onepass/quant.h"

namespace onepass::cpu {

/// v[k] = (normalized(x) * (gamma + gamma_offset) + beta) * smooth[k]. Branch 0 is always on, and
/// branch 1 when it has quantized values.
struct QuantOperands {
  SumOperands x;
  AffineOperands affine;
  std::array<Operand, 2> smooth;
  QuantType type;
  std::array<Operand, 2> quantized;
  Operand y_float32;
  Operand y;
};

/// Fills in the moments about zero and, in the same sweep, the absolute maxima of x * gamma *
/// smooth.
void measure_squares_and_absmaxes(const QuantOperands& operands, Extent extent,
                                  RowPartial* partials);

/// Fills in the absolute maxima of v.
void measure_absmaxes(const QuantOperands& operands, Extent extent, RowStates states,
                      RowPartial* partials);

struct QuantLimits {
  double epsilon;
  double largest;  ///< Q
  double min_scale;
};

/// Fills in the states of a tile that holds whole rows. Extreme rows are left incomplete; returns
/// whether there are none.
bool finalize_scales(const QuantOperands& operands, const QuantLimits& limits, Extent extent,
                     RowStates states);

/// quantized[k] = round(v[k] * multipliers[k]), and whichever float outputs are present.
void quantize(const QuantOperands& operands, Extent extent, RowStates states);

struct DequantOperands {
  Operand quantized;
  QuantType type;
  Operand scale;  ///< one float32 a row
  Operand x;
};

void dequantize(const DequantOperands& operands, Extent extent);

struct RotationOperands {
  Operand x;
  Operand shift;   ///< optional
  Operand smooth;  ///< optional
  bool rotate;
};

/// Writes (x + shift) * smooth for one row, rotated if asked, and returns its absolute maximum.
/// Every instruction set gives the same bits.
float smooth_and_rotate(const RotationOperands& operands, std::int64_t columns, float* to);

}  // namespace onepass::cpu
