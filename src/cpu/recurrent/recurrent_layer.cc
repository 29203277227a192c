#include "cpu/recurrent/recurrent_layer.h"

#include <algorithm>

#include "base/strided.h"
#include "runtime/float_mode.h"

namespace onepass {
namespace {

/// The shape of one direction's weights, of `rank` axes, with any that `expected` knows checked.
Shape one_direction(const Checker& check, Argument weights, int directions, const Shape& expected) {
  check.fits(weights.name, weights.tensor.shape);
  if (directions == 1 && weights.tensor.shape.rank() <= expected.rank()) {
    return check.matches(weights, expected);
  }
  Shape whole{directions};
  for (const std::int64_t size : expected) whole.push_back(size);
  return check.matches(weights, whole).slice(1, whole.rank());
}

std::array<int, 4> gate_sources(const Checker& check, std::string_view order,
                                std::string_view letters) {
  if (!std::ranges::is_permutation(order, letters)) {
    check.bad_value("gate_order must be an order of the letters ", letters, ", got '", order, "'");
  }
  std::array<int, 4> sources{};
  std::ranges::transform(letters, sources.begin(),
                         [&](char letter) { return static_cast<int>(order.find(letter)); });
  return sources;
}

template <class Options>
LayerShape check_layer(const Checker& check, Cell cell, std::string_view letters,
                       const LayerWeights& weights, std::string_view bias_name,
                       const Options& options) {
  if (options.direction > Direction::kBidirectional) {
    check.bad_value("direction must be one of Direction's values, got ",
                    static_cast<int>(options.direction));
  }
  const int directions = options.direction == Direction::kBidirectional ? 2 : 1;
  const auto gates = static_cast<int>(letters.size());
  const auto shape_of = [&](std::string_view name, const ConstTensor& tensor, const Shape& shape) {
    return one_direction(check, {name, tensor}, directions, shape);
  };
  check.required({"weight_ih", weights.input});
  check.required({"weight_hh", weights.hidden});
  check_weight_types(check, {"weight_ih", weights.input}, {"weight_ih_scale", weights.input_scale});
  check_weight_types(check, {"weight_hh", weights.hidden},
                     {"weight_hh_scale", weights.hidden_scale});
  check_weight_types(check, {"weight_hr", weights.projection},
                     {"weight_hr_scale", weights.projection_scale});
  const bool given_int8 = weights.input.dtype == DType::kInt8;
  for (const ConstTensor* other : {&weights.hidden, &weights.projection}) {
    if (*other && (other->dtype == DType::kInt8) != given_int8) {
      check.bad_type("the weights must all be int8 or all be floats, got ", weights.input.dtype,
                     " and ", other->dtype);
    }
  }
  check.floating({bias_name, weights.input_bias});
  check.floating({"bias_hh", weights.hidden_bias});
  const Shape input = shape_of("weight_ih", weights.input, {kUnknown, kUnknown});
  const Shape hidden = shape_of("weight_hh", weights.hidden, {input[0], kUnknown});
  const std::int64_t rows = hidden[0];
  if (rows == 0 || input[1] == 0 || (rows != kUnknown && rows % gates != 0)) {
    check.bad_value("weight_ih must be [", gates,
                    "H, I] for each direction, with H and I at least 1", ", got ",
                    weights.input.shape);
  }
  std::int64_t units = rows == kUnknown ? kUnknown : rows / gates;
  std::int64_t outputs = units;
  if (weights.projection) outputs = shape_of("weight_hr", weights.projection, {kUnknown, units})[0];
  if (outputs == 0) check.bad_value("weight_hr must not be empty, got ", weights.projection.shape);
  outputs = shape_of("weight_hh", weights.hidden, {rows, outputs})[1];
  if (!weights.projection) units = outputs;
  shape_of(bias_name, weights.input_bias, {rows});
  shape_of("bias_hh", weights.hidden_bias, {rows});
  shape_of("weight_ih_scale", weights.input_scale, {rows});
  shape_of("weight_hh_scale", weights.hidden_scale, {rows});
  shape_of("weight_hr_scale", weights.projection_scale, {outputs});
  const bool int8 = wants_int8(check, options.quantize) || given_int8;
  if (int8) {
    check_int8_depth(check, "weight_ih", input[1]);
    check_int8_depth(check, "weight_hh", std::max(units, outputs));
  }
  return {check,
          cell,
          options.direction,
          input[1],
          {units, gates, gate_sources(check, options.gate_order, letters)},
          outputs,
          int8 ? DType::kInt8 : weights.input.dtype,
          int8 ? DType::kInt8 : weights.hidden.dtype};
}

/// One direction's part of weights that have `rank` axes for each.
template <class View>
View part(const View& weights, int direction, int rank) {
  if (!weights || weights.shape.rank() == rank) return weights;
  return {bytes_of(weights) + direction * weights.stride(0) * size_of(weights.dtype),
          weights.dtype,
          weights.shape.slice(1, rank + 1),
          {weights.strides[1], weights.strides[2]}};
}

}  // namespace

LayerWeights layer_weights(const LstmWeights& weights, const LstmOptions& options) {
  return {.input = weights.weight_ih,
          .hidden = weights.weight_hh,
          .input_bias = weights.bias,
          .projection = weights.weight_hr,
          .forget_bias = static_cast<float>(options.forget_bias),
          .input_scale = weights.weight_ih_scale,
          .hidden_scale = weights.weight_hh_scale,
          .projection_scale = weights.weight_hr_scale};
}

LayerWeights layer_weights(const GruWeights& weights) {
  return {.input = weights.weight_ih,
          .hidden = weights.weight_hh,
          .input_bias = weights.bias_ih,
          .hidden_bias = weights.bias_hh,
          .input_scale = weights.weight_ih_scale,
          .hidden_scale = weights.weight_hh_scale};
}

LayerShape check_lstm(const Checker& check, const LstmWeights& weights,
                      const LstmOptions& options) {
  check.finite("forget_bias", options.forget_bias);
  return check_layer(check, weights.weight_hr ? Cell::kProjectedLstm : Cell::kLstm, "ifgo",
                     layer_weights(weights, options), "bias", options);
}

LayerShape check_gru(const Checker& check, const GruWeights& weights, const GruOptions& options) {
  return check_layer(check, options.linear_before_reset ? Cell::kGru : Cell::kResetFirstGru, "rzn",
                     layer_weights(weights), "bias_ih", options);
}

PackedLayer::PackedLayer(const LayerShape& shape, const LayerWeights& weights) : shape_(shape) {
  constexpr int kForgetGate = 1;
  const FloatMode mode;
  for (int direction = 0; direction < shape.directions(); ++direction) {
    const auto pack = [&](const ConstTensor& matrix, const ConstTensor& scales,
                          const ConstTensor& bias, const ColumnOrder& order) {
      return PackedMatrix(shape.check,
                          {part(matrix, direction, 2), part(scales, direction, 1),
                           part(bias, direction, 1), shape.quantized()},
                          order);
    };
    Matrices& packed = matrices_[static_cast<std::size_t>(direction)];
    packed.input = pack(weights.input, weights.input_scale, weights.input_bias, shape.order);
    packed.hidden = pack(weights.hidden, weights.hidden_scale, weights.hidden_bias, shape.order);
    if (weights.projection) {
      packed.projection = pack(weights.projection, weights.projection_scale, {}, {shape.outputs});
    }
    packed.input.shift_bias(shape.order, kForgetGate, weights.forget_bias);
  }
}

RecurrentInt8Weights<TensorType> PackedLayer::int8_weight_types() const {
  if (!shape_.quantized()) shape_.check.bad_value("a layer in float has no int8 weights");
  const std::int64_t directions = shape_.directions();
  const std::int64_t rows = shape_.order.gates * shape_.order.units;
  const TensorType for_each_row{DType::kFloat32, {directions, rows}};
  RecurrentInt8Weights<TensorType> types{
      .weight_ih = {DType::kInt8, {directions, rows, shape_.inputs}},
      .weight_hh = {DType::kInt8, {directions, rows, shape_.outputs}},
      .weight_ih_scale = for_each_row,
      .weight_hh_scale = for_each_row,
      .bias_ih = for_each_row,
      .bias_hh = shape_.is_lstm() ? TensorType() : for_each_row};
  if (shape_.cell == Cell::kProjectedLstm) {
    types.weight_hr = {DType::kInt8, {directions, shape_.outputs, shape_.order.units}};
    types.weight_hr_scale = {DType::kFloat32, {directions, shape_.outputs}};
  }
  return types;
}

void PackedLayer::unpack(const RecurrentInt8Weights<Tensor>& out) const {
  for (int direction = 0; direction < shape_.directions(); ++direction) {
    const auto write = [&](const PackedMatrix& matrix, const ColumnOrder& order,
                           const Tensor& weights, const Tensor& scales, const Tensor& bias) {
      matrix.unpack(shape_.check, order, part(weights, direction, 2), part(scales, direction, 1),
                    part(bias, direction, 1));
    };
    const Matrices& packed = matrices(direction);
    write(packed.input, shape_.order, out.weight_ih, out.weight_ih_scale, out.bias_ih);
    write(packed.hidden, shape_.order, out.weight_hh, out.weight_hh_scale, out.bias_hh);
    if (out.weight_hr) {
      write(packed.projection, {shape_.outputs}, out.weight_hr, out.weight_hr_scale, {});
    }
  }
}

std::int64_t PackedLayer::bytes() const {
  const Matrices& one = matrices_[0];
  return shape_.directions() * (one.input.bytes() + one.hidden.bytes() + one.projection.bytes());
}

}  // namespace onepass
