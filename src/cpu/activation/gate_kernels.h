#pragma once

// The kernels of the gated activations. Each works on one tile, under FloatMode.

#include "cpu/simd/operand.h"
#include "onepass/activation.h"

namespace onepass::cpu {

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

/// The tables are float32 rows, padded to whole chunks, or null.
struct GateGradientOperands {
  Operand dy;
  Operand gate;
  Operand up;
  Operand dgate;
  Operand dup;
  const float* gate_bias;
  const float* up_bias;
  float* dgate_bias;  ///< These two are added to.
  float* dup_bias;
  Activation activation;
};

void gate_gradient(const GateGradientOperands& operands, Extent extent);

}  // namespace onepass::cpu
