#pragma once

// What the drivers of the quantizers take from their checks.

#include <string_view>

#include "base/checker.h"
#include "onepass/quant.h"

namespace onepass {

inline constexpr Checker kRmsNormQuant("add_rms_norm_dynamic_quant");
inline constexpr Checker kDynamicQuant("dynamic_quant");
inline constexpr Checker kLayerNormQuant("add_layer_norm_dynamic_quant");
inline constexpr Checker kActivationQuant("activation_dynamic_quant");
inline constexpr Checker kDequantize("dequantize");

struct QuantFormat {
  double largest;  ///< Q: the quantized value that a row's absolute maximum becomes
  DType storage;
  bool packed;  ///< two quantized values a byte
};

/// `name` is the argument that gave the type.
inline QuantFormat format_of(const Checker& check, std::string_view name, QuantType type) {
  switch (type) {
    case QuantType::kInt8:
      return {127, DType::kInt8, false};
    case QuantType::kInt4:
      return {7, DType::kUInt8, true};
    case QuantType::kFloat8E4M3FN:
      return {448, DType::kFloat8E4M3FN, false};
    case QuantType::kFloat8E5M2:
      return {57344, DType::kFloat8E5M2, false};
    case QuantType::kHiFloat8:
      return {32768, DType::kUInt8, false};
  }
  check.bad_value(name, " must be a QuantType, got ", static_cast<int>(type));
}

/// The format of dequantize's y, which has this type.
QuantType source_type(DType dtype, const DequantizeOptions& options);

inline GatedActivationInputs gate_inputs(const ActivationDynamicQuantInputs& in) {
  return {in.x, in.bias, in.up, in.up_bias};
}

/// A row is as many of the last axes of x1 as gamma has.
int normalized_axes(const AddRmsNormDynamicQuantInputs& in);

}  // namespace onepass
