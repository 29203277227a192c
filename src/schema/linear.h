#pragma once

// What the drivers of the int8 linear layers take from their checks.

#include <cstdint>
#include <optional>

#include "base/checker.h"
#include "onepass/linear.h"

namespace onepass {

inline constexpr Checker kLinear("QuantizedLinear");
inline constexpr Checker kGroup("QuantizedLinearGroup");
inline constexpr Checker kMlp("QuantizedMLP");

/// Checks a layer's weights, which need no data. Returns [N, K].
Shape check_linear_weights(const Checker& check, const QuantizedLinearWeights& weights);

/// The result of a call with so many inputs and outputs.
TensorType infer_product(const Checker& check, std::int64_t inputs, std::int64_t outputs,
                         const QuantizedLinearInputs& in, DType dtype);

/// How many results a layer with so many outputs has, after its activation and gate.
std::int64_t activated_width(const Checker& check, std::int64_t outputs, Activation activation,
                             std::optional<Gate> gate);

/// Checks a call of one layer, whose weight has this shape.
TensorType infer_layer(const Shape& weight, const QuantizedLinearInputs& in,
                       const QuantizedLinearOptions& options);

}  // namespace onepass
