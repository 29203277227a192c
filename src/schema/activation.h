#pragma once

// The checks and views of gated_activation, which other operators with a gate share.

#include "base/checker.h"
#include "onepass/activation.h"

namespace onepass {

inline constexpr Checker kGated("gated_activation");
inline constexpr Checker kBiasGateGelu("bias_gate_gelu");
inline constexpr GatedActivationOptions kGeluOnFirstHalf{.activation = Activation::kGeluTanh};

/// Refuses kNone too.
void check_activation(const Checker& check, Activation activation);

TensorType infer_gate(const Checker& check, const GatedActivationInputs& in,
                      const GatedActivationOptions& options);

/// The same inputs with the gate in x, and the other half in up.
GatedActivationInputs split_gate(const GatedActivationInputs& in, Gate gate);

}  // namespace onepass
