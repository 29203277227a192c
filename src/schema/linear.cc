// The checks of the int8 linear layers.

#include "schema/linear.h"

#include "schema/activation.h"
#include "schema/weights.h"

namespace onepass {

namespace {

/// Returns [N, K].
Shape check_int4_weight(const Checker& check, const QuantizedLinearWeights& weights) {
  const Shape shape = check.matches({"weight", weights.weight}, {kUnknown, kUnknown});
  if (!weights.weight_scale) {
    check.floating({"weight", weights.weight});
    if (shape[1] == kUnknown || shape[1] % 2 == 0) return shape;
    check.bad_value("int4 needs an even number of inputs, got ", shape[1]);
  }
  if (weights.weight.dtype != DType::kUInt8 || weights.weight_scale.dtype != DType::kFloat32) {
    check.bad_type("an int4 weight and its weight_scale must be uint8 and float32, got ",
                   weights.weight.dtype, " and ", weights.weight_scale.dtype);
  }
  check_int8_depth(check, "weight", shape[1]);
  return shape[1] == kUnknown ? shape : shape.with(1, 2 * shape[1]);
}

}  // namespace

Shape check_linear_weights(const Checker& check, const QuantizedLinearWeights& weights) {
  check.required({"weight", weights.weight});
  if (weights.format == WeightFormat::kInt8) {
    check_weight_types(check, {"weight", weights.weight}, {"weight_scale", weights.weight_scale});
  } else if (weights.format != WeightFormat::kInt4) {
    check.bad_value("format must be int8 or int4");
  }
  const Shape shape = weights.format == WeightFormat::kInt4
                          ? check_int4_weight(check, weights)
                          : check.matches({"weight", weights.weight}, {kUnknown, kUnknown});
  if (shape[0] == 0 || shape[1] == 0) check.bad_value("weight must not be empty, got ", shape);
  const Shape outputs = check.floats({"weight_scale", weights.weight_scale},
                                     check.floats({"bias", weights.bias}, {shape[0]}));
  const Shape inputs = check.floats({"smooth_scale", weights.smooth_scale}, {shape[1]});
  check_int8_depth(check, "weight", inputs[0]);
  return {outputs[0], inputs[0]};
}

TensorType infer_product(const Checker& check, std::int64_t inputs, std::int64_t outputs,
                         const QuantizedLinearInputs& in, DType dtype) {
  check.required({"y", in.y});
  const bool quantized = in.y.dtype == DType::kInt8;
  if (quantized) {
    check.required({"scale", in.scale});
    if (in.scale.dtype != DType::kFloat32) {
      check.bad_type("scale must be float32, got ", in.scale.dtype);
    }
  } else if (in.scale) {
    check.bad_type("y must be int8, got ", in.y.dtype, "; float rows come without a scale");
  } else {
    check.rows({"y", in.y});
  }
  if (in.y.shape.rank() == 0) check.bad_value("y must have at least one axis, got a scalar");
  check.matches({"y", in.y}, in.y.shape.with(-1, inputs));
  Shape shape = check.matches({"scale", in.scale}, in.y.shape.slice(0, in.y.shape.rank() - 1));
  shape.push_back(outputs);
  return {check.result_dtype(dtype, quantized ? DType::kFloat32 : in.y.dtype),
          check.floats({"residual", in.residual}, shape)};
}

std::int64_t activated_width(const Checker& check, std::int64_t outputs, Activation activation,
                             std::optional<Gate> gate) {
  if (gate || activation != Activation::kNone) check_activation(check, activation);
  if (!gate || outputs == kUnknown) return outputs;
  if (outputs % 2 != 0) check.bad_value("a gate needs an even number of outputs, got ", outputs);
  return outputs / 2;
}

TensorType infer_layer(const Shape& weight, const QuantizedLinearInputs& in,
                       const QuantizedLinearOptions& options) {
  const std::int64_t width = activated_width(kLinear, weight[0], options.activation, options.gate);
  return infer_product(kLinear, weight[1], width, in, options.dtype);
}

TensorType infer_quantized_linear(const QuantizedLinearWeights& weights,
                                  const QuantizedLinearInputs& in,
                                  const QuantizedLinearOptions& options) {
  return infer_layer(check_linear_weights(kLinear, weights), in, options);
}

}  // namespace onepass
