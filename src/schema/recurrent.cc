// LSTM, GRU and dynamic_rnn_v2: their checks, and the table entry of the last.

#include "schema/recurrent.h"

#include <algorithm>

#include "schema/cann_lstm.h"
#include "schema/table.h"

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

RecurrentResults<TensorType> infer_layer(const LayerShape& layer, const RecurrentInputs& in,
                                         const RecurrentOptions& options, const InputNames& names) {
  const Checker& check = layer.check;
  check.rows({"x", in.x});
  const Shape x = check.matches({"x", in.x}, {kUnknown, kUnknown, layer.inputs});
  const int batch_axis = options.batch_first ? 0 : 1;
  check.integers({names.lengths, in.lengths});
  if (in.c0 && !layer.is_lstm()) check.bad_value("c0 must be left out: only an LSTM has a cell");
  const int directions = layer.directions();
  const std::int64_t batch = check.matches({names.lengths, in.lengths}, {x[batch_axis]})[0];
  Shape h = check.floats({names.h0, in.h0}, {directions, batch, layer.outputs});
  const Shape c = check.floats({names.c0, in.c0}, {directions, h[1], layer.order.units});
  h = h.with(1, c[1]);
  const Shape y = x.with(batch_axis, h[1]).with(2, h[2] == kUnknown ? kUnknown : directions * h[2]);
  return {{in.x.dtype, y},
          {DType::kFloat32, h},
          layer.is_lstm() ? TensorType{DType::kFloat32, c} : TensorType()};
}

LayerShape check_dynamic_rnn(const DynamicRnnV2Inputs& in, const DynamicRnnV2Options& options) {
  const Checker& check = kDynamicRnn;
  check.required({"weight_input", in.weight_input});
  check.required({"weight_hidden", in.weight_hidden});
  check.fits("weight_hidden", in.weight_hidden.shape);
  check.fits("weight_input", in.weight_input.shape);
  const Shape hidden = check.floats({"weight_hidden", in.weight_hidden}, {kUnknown, kUnknown});
  const std::int64_t columns = hidden[0] == kUnknown ? hidden[1] : 4 * hidden[0];

  if (columns == 0 || (hidden[1] != kUnknown && (hidden[1] != columns || columns % 4 != 0))) {
    check.bad_value("weight_hidden must be [H, 4H] with H at least 1, got ", hidden);
  }
  const Shape input = check.floats({"weight_input", in.weight_input}, {kUnknown, columns});
  if (input[0] == 0) check.bad_value("weight_input must not be empty, got ", input);
  check.floats({"b", in.b}, {columns});
  if (options.gate_order != "ijfo" && options.gate_order != "ifco") {
    check.bad_value("gate_order must be ijfo or ifco, got '", options.gate_order, "'");
  }
  if (options.direction == Direction::kBidirectional) {
    check.bad_value("direction must be forward or reverse, got bidirectional");
  }
  if (options.quantize) check_int8_depth(check, "weight_input", input[0]);
  return check_lstm(check, lstm_weights(in), lstm_options(options));
}

RecurrentResults<TensorType> infer_lstm(const LstmWeights& weights, const LstmOptions& layer,
                                        const RecurrentInputs& in,
                                        const RecurrentOptions& options) {
  return infer_layer(check_lstm(kLstmLayer, weights, layer), in, options);
}

RecurrentResults<TensorType> infer_gru(const GruWeights& weights, const GruOptions& layer,
                                       const RecurrentInputs& in, const RecurrentOptions& options) {
  return infer_layer(check_gru(kGruLayer, weights, layer), in, options);
}

DynamicRnnV2Results<TensorType> infer_dynamic_rnn_v2(const DynamicRnnV2Inputs& in,
                                                     const DynamicRnnV2Options& options) {
  const auto [y, h, c] =
      infer_layer(check_dynamic_rnn(in, options), step_inputs(in), {}, kCannNames);
  const TensorType gate = options.return_gates ? y : TensorType();
  return {y, h, c, gate, gate, gate, gate, gate};
}

namespace table {
namespace {

Operator dynamic_rnn_v2_entry() {
  using Input = DynamicRnnV2Inputs;
  using Option = DynamicRnnV2Options;
  return {.name = "dynamic_rnn_v2",
          .parameters = {{"x", &Input::x, Need::kRequired},
                         {"weight_input", &Input::weight_input, Need::kRequired, Role::kWeights},
                         {"weight_hidden", &Input::weight_hidden, Need::kRequired, Role::kWeights},
                         {"b", &Input::b},
                         {"seq_length", &Input::seq_length, Role::kLengths},
                         {"init_h", &Input::init_h},
                         {"init_c", &Input::init_c},
                         {"gate_order", &Option::gate_order},
                         {"forget_bias", &Option::forget_bias},
                         {"direction", &Option::direction},
                         {"quantize", &Option::quantize},
                         {"return_gates", &Option::return_gates}},
          .outputs = {{"y"},
                      {"output_h"},
                      {"output_c"},
                      {"i", "return_gates"},
                      {"j", "return_gates"},
                      {"f", "return_gates"},
                      {"o", "return_gates"},
                      {"tanhc", "return_gates"}},
          .functions = functions_of<infer_dynamic_rnn_v2, dynamic_rnn_v2>(),
          .independent = Independent::kNothing,
          .takes_out = false};
}

}  // namespace

std::vector<Operator> recurrent_operators() { return {dynamic_rnn_v2_entry()}; }

}  // namespace table
}  // namespace onepass
