#include "ops/recurrent_layer.h"

#include <algorithm>

#include "core/float_mode.h"
#include "core/strided.h"

namespace onepass {
namespace {

/// The shape of one direction's weights, of `rank` axes, with any that `expected` knows checked.
Shape one_direction(const Checker& check, Argument weights, int directions, const Shape& expected) {
  check.floating(weights);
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
  const bool int8 = wants_int8(check, options.quantize);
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
ConstTensor part(const ConstTensor& weights, int direction, int rank) {
  if (!weights || weights.shape.rank() == rank) return weights;
  return {bytes_of(weights) + direction * weights.stride(0) * size_of(weights.dtype),
          weights.dtype,
          weights.shape.slice(1, rank + 1),
          {weights.strides[1], weights.strides[2]}};
}

}  // namespace

LayerShape check_lstm(const Checker& check, const LstmWeights& weights,
                      const LstmOptions& options) {
  check.finite("forget_bias", options.forget_bias);
  return check_layer(check, weights.weight_hr ? Cell::kProjectedLstm : Cell::kLstm, "ifgo",
                     {weights.weight_ih, weights.weight_hh, weights.bias, {}, weights.weight_hr},
                     "bias", options);
}

LayerShape check_gru(const Checker& check, const GruWeights& weights, const GruOptions& options) {
  return check_layer(check, options.linear_before_reset ? Cell::kGru : Cell::kResetFirstGru, "rzn",
                     {weights.weight_ih, weights.weight_hh, weights.bias_ih, weights.bias_hh},
                     "bias_ih", options);
}

PackedLayer::PackedLayer(const LayerShape& shape, const LayerWeights& weights) : shape_(shape) {
  constexpr int kForgetGate = 1;
  const FloatMode mode;
  for (int direction = 0; direction < shape.directions(); ++direction) {
    const auto pack = [&](const ConstTensor& matrix, const ConstTensor& bias,
                          const ColumnOrder& order) {
      return PackedMatrix(shape.check.op(), part(matrix, direction, 2), part(bias, direction, 1),
                          order, shape.quantized());
    };
    Matrices& packed = matrices_[static_cast<std::size_t>(direction)];
    packed.input = pack(weights.input, weights.input_bias, shape.order);
    packed.hidden = pack(weights.hidden, weights.hidden_bias, shape.order);
    if (weights.projection) packed.projection = pack(weights.projection, {}, {shape.outputs});
    packed.input.shift_bias(shape.order, kForgetGate, weights.forget_bias);
  }
}

std::int64_t PackedLayer::bytes() const {
  const Matrices& one = matrices_[0];
  return shape_.directions() * (one.input.bytes() + one.hidden.bytes() + one.projection.bytes());
}

}  // namespace onepass
