// The quantizers and dequantize: their checks, and their table entries.

#include "schema/quantize.h"

#include <algorithm>
#include <array>
#include <initializer_list>

#include "schema/activation.h"
#include "schema/table.h"

namespace onepass {
namespace {

/// Checks parameters that have the shape of the last `axes` axes, and may tell it. Returns the
/// shape of the rows.
Shape with_vectors(const Checker& check, const Shape& shape,
                   std::initializer_list<Argument> vectors, int axes = 1) {
  Shape row = shape.has_rank() ? shape.slice(shape.rank() - axes, shape.rank()) : Shape{};
  while (row.rank() < axes) row.push_back(kUnknown);
  for (const Argument& vector : vectors) row = check.floats(vector, row);
  Shape told = shape;
  for (int axis = -axes; axis < 0; ++axis) told = told.with(axis, row[axis]);
  return told;
}

/// The quantized values and scales of rows that cover the last `axes` axes of this shape.
DynamicQuantResults<TensorType> branch_types(const Checker& check, const Shape& shape,
                                             QuantType type, int axes = 1) {
  const QuantFormat format = format_of(check, "dst_type", type);
  std::int64_t length = shape[-1];
  if (format.packed && length != kUnknown) {
    if (length % 2 != 0)
      check.bad_value("dst_type int4 needs an even last axis, got shape ", shape);
    length /= 2;
  }
  return {{format.storage, shape.with(-1, length)},
          {DType::kFloat32, shape.slice(0, shape.rank() - axes)}};
}

/// Which of y1, y2, y3 and y4 are on.
std::array<bool, 4> resolve_mask(const AddRmsNormDynamicQuantInputs& in,
                                 const AddRmsNormDynamicQuantOptions& options) {
  if (!options.output_mask) {
    if (in.smooth_scale2 && !in.smooth_scale1) {
      kRmsNormQuant.bad_value(
          "smooth_scale2 needs smooth_scale1, or an output_mask that turns y2 on");
    }
    return {true, static_cast<bool>(in.smooth_scale2), true, true};
  }
  const std::array<bool, 4> mask = *options.output_mask;
  if (!mask[0] && !mask[1])
    kRmsNormQuant.bad_value("output_mask must turn y1 or y2 on, got both off");
  if (in.smooth_scale1 && !mask[0])
    kRmsNormQuant.bad_value("smooth_scale1 is given, so output_mask must turn y1 on");
  if (in.smooth_scale2 && !mask[1])
    kRmsNormQuant.bad_value("smooth_scale2 is given, so output_mask must turn y2 on");
  return mask;
}

}  // namespace

int normalized_axes(const AddRmsNormDynamicQuantInputs& in) {
  return in.gamma ? std::max(in.gamma.shape.rank(), 1) : 1;
}

QuantType source_type(DType dtype, const DequantizeOptions& options) {
  if (options.src_type) {
    const DType storage = format_of(kDequantize, "src_type", *options.src_type).storage;
    if (dtype != storage) {
      kDequantize.bad_type("y must be ", storage, " for src_type ", name_of(*options.src_type),
                           ", got ", dtype);
    }
    return *options.src_type;
  }
  if (dtype == DType::kInt8) return QuantType::kInt8;
  if (dtype == DType::kFloat8E4M3FN) return QuantType::kFloat8E4M3FN;
  if (dtype == DType::kFloat8E5M2) return QuantType::kFloat8E5M2;
  if (dtype == DType::kUInt8)
    kDequantize.bad_value("src_type must say whether a uint8 y holds int4 or hifloat8");
  kDequantize.bad_type("y must be int8, uint8, float8_e4m3fn or float8_e5m2, got ", dtype);
}

AddRmsNormDynamicQuantResults<TensorType> infer_add_rms_norm_dynamic_quant(
    const AddRmsNormDynamicQuantInputs& in, const AddRmsNormDynamicQuantOptions& options) {
  kRmsNormQuant.rows({"x1", in.x1});
  kRmsNormQuant.required({"gamma", in.gamma});
  const Shape rows = kRmsNormQuant.more_rows({"x2", in.x2}, in.x1.shape);
  const int axes = normalized_axes(in);
  if (rows.has_rank() && axes > rows.rank()) {
    kRmsNormQuant.bad_value("gamma must have the shape of the last axes of x1, ", rows, ", got ",
                            in.gamma.shape);
  }
  const Shape shape = with_vectors(kRmsNormQuant, rows,
                                   {{"gamma", in.gamma},
                                    {"smooth_scale1", in.smooth_scale1},
                                    {"smooth_scale2", in.smooth_scale2},
                                    {"beta", in.beta}},
                                   axes);
  kRmsNormQuant.epsilon(options.epsilon);
  kRmsNormQuant.finite("gamma_offset", options.gamma_offset);
  if (!(options.min_scale >= 0 && options.min_scale <= 1e30)) {
    kRmsNormQuant.bad_value("min_scale must be from 0 to 1e30, got ", options.min_scale);
  }
  const std::array<bool, 4> mask = resolve_mask(in, options);
  const auto [quantized, scale] = branch_types(kRmsNormQuant, shape, options.dst_type, axes);
  const auto when = [](bool on, const TensorType& type) { return on ? type : TensorType{}; };
  return {.y1 = when(mask[0], quantized),
          .y2 = when(mask[1], quantized),
          .y3 = when(mask[2], {DType::kFloat32, shape}),
          .y4 = when(mask[3], {in.x1.dtype, shape}),
          .x = {in.x1.dtype, shape},
          .scale1 = when(mask[0], scale),
          .scale2 = when(mask[1], scale)};
}

DynamicQuantResults<TensorType> infer_dynamic_quant(const DynamicQuantInputs& in,
                                                    const DynamicQuantOptions& options) {
  kDynamicQuant.rows({"x", in.x});
  return branch_types(kDynamicQuant,
                      with_vectors(kDynamicQuant, in.x.shape, {{"smooth_scale", in.smooth_scale}}),
                      options.dst_type);
}

AddLayerNormDynamicQuantResults<TensorType> infer_add_layer_norm_dynamic_quant(
    const AddLayerNormDynamicQuantInputs& in, const AddLayerNormDynamicQuantOptions& options) {
  kLayerNormQuant.rows({"x1", in.x1});
  const Shape shape =
      with_vectors(kLayerNormQuant, kLayerNormQuant.more_rows({"x2", in.x2}, in.x1.shape),
                   {{"gamma", in.gamma}, {"beta", in.beta}, {"smooth_scale", in.smooth_scale}});
  kLayerNormQuant.epsilon(options.epsilon);
  const auto [y, scale] = branch_types(kLayerNormQuant, shape, options.dst_type);
  const TensorType rows{in.x1.dtype, shape};
  return {y, scale, options.return_normalized ? rows : TensorType(),
          options.return_sum ? rows : TensorType()};
}

DynamicQuantResults<TensorType> infer_activation_dynamic_quant(
    const ActivationDynamicQuantInputs& in, const ActivationDynamicQuantOptions& options) {
  Shape shape;
  if (options.gate || in.up || in.up_bias) {
    const GatedActivationOptions gated{options.activation, options.gate.value_or(Gate::kFirst)};
    shape = infer_gate(kActivationQuant, gate_inputs(in), gated).shape;
  } else {
    kActivationQuant.rows({"x", in.x});
    check_activation(kActivationQuant, options.activation);
    shape = with_vectors(kActivationQuant, in.x.shape, {{"bias", in.bias}});
  }
  return branch_types(kActivationQuant,
                      with_vectors(kActivationQuant, shape, {{"smooth_scale", in.smooth_scale}}),
                      options.dst_type);
}

TensorType infer_dequantize(const DequantizeInputs& in, const DequantizeOptions& options) {
  kDequantize.required({"y", in.y});
  kDequantize.required({"scale", in.scale});
  const QuantType type = source_type(in.y.dtype, options);
  if (in.scale.dtype != DType::kFloat32)
    kDequantize.bad_type("scale must be float32, got ", in.scale.dtype);
  const Shape& quantized = in.y.shape;
  if (quantized.rank() == 0) kDequantize.bad_value("y must have at least one axis, got a scalar");
  kDequantize.fits("y", quantized);
  Shape shape = kDequantize.matches({"scale", in.scale}, quantized.slice(0, quantized.rank() - 1));
  shape.push_back(type == QuantType::kInt4 && quantized[-1] != kUnknown ? 2 * quantized[-1]
                                                                        : quantized[-1]);
  return {DType::kFloat32, shape};
}

namespace table {
namespace {

Operator add_rms_norm_dynamic_quant_entry() {
  using Input = AddRmsNormDynamicQuantInputs;
  using Option = AddRmsNormDynamicQuantOptions;
  return {.name = "add_rms_norm_dynamic_quant",
          .parameters = {{"x1", &Input::x1, Need::kRequired},
                         {"x2", &Input::x2, Role::kSameShape},
                         {"gamma", &Input::gamma, Need::kRequired},
                         {"smooth_scale1", &Input::smooth_scale1},
                         {"smooth_scale2", &Input::smooth_scale2},
                         {"beta", &Input::beta},
                         {"epsilon", &Option::epsilon},
                         {"gamma_offset", &Option::gamma_offset},
                         {"output_mask", &Option::output_mask},
                         {"dst_type", &Option::dst_type},
                         {"min_scale", &Option::min_scale},
                         {"rotate", &Option::rotate}},
          .outputs = {{"y1", "output_mask", 0},
                      {"y2", "output_mask", 1, "smooth_scale2"},
                      {"y3", "output_mask", 2},
                      {"y4", "output_mask", 3},
                      {"x"},
                      {"scale1", "output_mask", 0},
                      {"scale2", "output_mask", 1, "smooth_scale2"}},
          .functions = functions_of<infer_add_rms_norm_dynamic_quant, add_rms_norm_dynamic_quant>(),
          .resized_axes = 1};
}

Operator dynamic_quant_entry() {
  using Input = DynamicQuantInputs;
  using Option = DynamicQuantOptions;
  return {.name = "dynamic_quant",
          .parameters = {{"x", &Input::x, Need::kRequired},
                         {"smooth_scale", &Input::smooth_scale},
                         {"dst_type", &Option::dst_type},
                         {"rotate", &Option::rotate}},
          .outputs = {{"y"}, {"scale"}},
          .functions = functions_of<infer_dynamic_quant, dynamic_quant>(),
          .resized_axes = 1};
}

Operator add_layer_norm_dynamic_quant_entry() {
  using Input = AddLayerNormDynamicQuantInputs;
  using Option = AddLayerNormDynamicQuantOptions;
  return {
      .name = "add_layer_norm_dynamic_quant",
      .parameters = {{"x1", &Input::x1, Need::kRequired},
                     {"x2", &Input::x2, Role::kSameShape},
                     {"gamma", &Input::gamma},
                     {"beta", &Input::beta},
                     {"smooth_scale", &Input::smooth_scale},
                     {"epsilon", &Option::epsilon},
                     {"return_normalized", &Option::return_normalized},
                     {"return_sum", &Option::return_sum},
                     {"dst_type", &Option::dst_type},
                     {"rotate", &Option::rotate}},
      .outputs = {{"y"}, {"scale"}, {"normalized", "return_normalized"}, {"x", "return_sum"}},
      .functions = functions_of<infer_add_layer_norm_dynamic_quant, add_layer_norm_dynamic_quant>(),
      .resized_axes = 1};
}

Operator activation_dynamic_quant_entry() {
  using Input = ActivationDynamicQuantInputs;
  using Option = ActivationDynamicQuantOptions;
  return {.name = "activation_dynamic_quant",
          .parameters = {{"x", &Input::x, Need::kRequired},
                         {"bias", &Input::bias},
                         {"activation", &Option::activation, Need::kRequired},
                         {"gate", &Option::gate},
                         {"up", &Input::up, Role::kSameShape},
                         {"up_bias", &Input::up_bias},
                         {"smooth_scale", &Input::smooth_scale},
                         {"dst_type", &Option::dst_type},
                         {"rotate", &Option::rotate}},
          .outputs = {{"y"}, {"scale"}},
          .functions = functions_of<infer_activation_dynamic_quant, activation_dynamic_quant>(),
          .resized_axes = 1};
}

Operator dequantize_entry() {
  using Input = DequantizeInputs;
  using Option = DequantizeOptions;
  return {.name = "dequantize",
          .parameters = {{"y", &Input::y, Need::kRequired},
                         {"scale", &Input::scale, Need::kRequired, Role::kPerRow},
                         {"src_type", &Option::src_type}},
          .outputs = {{"x"}},
          .functions = functions_of<infer_dequantize, dequantize>(),
          .resized_axes = 1,
          .takes_out = false};
}

}  // namespace

std::vector<Operator> quantize_operators() {
  return {add_rms_norm_dynamic_quant_entry(), dynamic_quant_entry(),
          add_layer_norm_dynamic_quant_entry(), activation_dynamic_quant_entry(),
          dequantize_entry()};
}

}  // namespace table
}  // namespace onepass
