// The recurrent nodes.

#include <algorithm>
#include <array>

#include "base/scalar.h"
#include "base/strided.h"
#include "bindings/onnxruntime/table_nodes.h"
#include "schema/cann_lstm.h"

namespace onepass::ort {
namespace {

std::optional<QuantType> quantize_of(const Call& call) {
  if (call.text("quantize").empty()) return std::nullopt;
  return call.choice("quantize", quant_type_named);
}

/// The inputs that an LSTM or a GRU packs.
const Names& weight_names() {
  static const Names names{"weight_ih",      "weight_hh", "weight_hr",       "bias",
                           "bias_ih",        "bias_hh",   "weight_ih_scale", "weight_hh_scale",
                           "weight_hr_scale"};
  return names;
}

/// The arguments and results of a recurrent node, which follow ONNX's LSTM and GRU: with
/// batch_first the states are [B, D, H], and a sequence without steps ends in states of zero.
class Steps {
 public:
  explicit Steps(Call& call)
      : call_(call),
        options_{call.flag("batch_first")},
        in_{call.input("x"), call.input("lengths"), oriented(call.input("h0")),
            oriented(call.input("c0"))} {}

  const RecurrentInputs& inputs() const { return in_; }
  const RecurrentOptions& options() const { return options_; }

  /// `make` packs the layer.
  template <class Make>
  void run(const RecurrentResults<TensorType>& types, const Make& make) const {
    const Shape& y = types.y.shape;
    const Shape& h = types.h.shape;
    const Tensor split = call_.output("y", {types.y.dtype, {y[0], y[1], h[0], h[2]}});
    const RecurrentResults<Tensor> out{
        {split.data, types.y}, state("h", types.h), state("c", types.c)};
    call_.run([&](const Context& context) {
      (*call_.packed(weight_names(), make))(in_, out, options_, context);
      clear_unstarted(out.h);
      if (out.c) clear_unstarted(out.c);
    });
  }

 private:
  template <class View>
  View oriented(View view) const {
    return options_.batch_first ? swap_first_axes(view) : view;
  }

  Tensor state(std::string_view name, const TensorType& type) const {
    return oriented(call_.output(name, oriented(Tensor(type))));
  }

  void clear_unstarted(const Tensor& state) const {
    const ConstTensor& lengths = in_.lengths;
    for (std::int64_t index = 0; index < state.shape[1]; ++index) {
      const std::int64_t length =
          lengths ? load_integer(bytes_of(lengths) + index * size_of(lengths.dtype), lengths.dtype)
                  : in_.x.shape[options_.batch_first ? 1 : 0];
      for (std::int64_t direction = 0; length == 0 && direction < state.shape[0]; ++direction) {
        float* const first =
            static_cast<float*>(state.data) + direction * state.stride(0) + index * state.stride(1);
        std::fill_n(first, state.shape[2], 0.0F);
      }
    }
  }

  Call& call_;
  RecurrentOptions options_;
  RecurrentInputs in_;
};

LstmWeights lstm_weights_of(Call& call) {
  return {
      call.input("weight_ih"),      call.input("weight_hh"),       call.input("bias"),
      call.input("weight_hr"),      call.input("weight_ih_scale"), call.input("weight_hh_scale"),
      call.input("weight_hr_scale")};
}

void lstm_node(Call& call) {
  const LstmWeights weights = lstm_weights_of(call);
  const LstmOptions options{call.choice("direction", direction_named), call.text("gate_order"),
                            call.number("forget_bias"), quantize_of(call)};
  const Steps steps(call);
  steps.run(infer_lstm(weights, options, steps.inputs(), steps.options()),
            [&] { return Lstm(weights, options); });
}

/// One step, on matrices. As in ONNX's Add and Mul, one row stands for any number.
void lstm_cell_node(Call& call) {
  const LstmWeights weights = lstm_weights_of(call);
  const LstmOptions options{.gate_order = call.text("gate_order"), .quantize = quantize_of(call)};
  constexpr std::array kNames{"x", "h0", "c0"};
  std::array<ConstTensor, kNames.size()> given;
  std::int64_t batch = 1;
  for (std::size_t index = 0; index < given.size(); ++index) {
    given[index] = call.input(kNames[index]);
    call.check().required({kNames[index], given[index]});
    const std::int64_t rows =
        call.check().matches({kNames[index], given[index]}, {kUnknown, kUnknown})[0];
    if (batch == 1 || (batch == kUnknown && rows != 1)) batch = rows;
  }
  for (ConstTensor& matrix : given) {
    const Shape shape = matrix.shape;
    matrix = {matrix.data,
              matrix.dtype,
              {1, shape[0] == 1 ? batch : shape[0], shape[1]},
              {0, shape[0] == 1 ? 0 : shape[1], 1}};
  }
  const RecurrentInputs in{given[0], {}, given[1], given[2]};
  const auto types = infer_lstm(weights, options, in);
  const auto state = [&](std::string_view name, const TensorType& type) {
    return Tensor(call.output(name, {type.dtype, type.shape.slice(1, 3)}).data, type);
  };
  const RecurrentResults<Tensor> out{call.output("y", types.y), state("h", types.h),
                                     state("c", types.c)};
  call.run([&](const Context& context) {
    const auto layer = call.packed(weight_names(), [&] { return Lstm(weights, options); });
    (*layer)(in, out, {}, context);
  });
}

void gru_node(Call& call) {
  const GruWeights weights{call.input("weight_ih"),       call.input("weight_hh"),
                           call.input("bias_ih"),         call.input("bias_hh"),
                           call.input("weight_ih_scale"), call.input("weight_hh_scale")};
  const GruOptions options{call.choice("direction", direction_named), call.text("gate_order"),
                           call.flag("linear_before_reset"), quantize_of(call)};
  const Steps steps(call);
  steps.run(infer_gru(weights, options, steps.inputs(), steps.options()),
            [&] { return Gru(weights, options); });
}

/// The table's node, but for keeping the packed weights from run to run.
void dynamic_rnn_node(Call& call) {
  TableCall front_end(call);
  DynamicRnnV2Inputs in;
  DynamicRnnV2Options options;
  front_end.read(&in, &options);
  const auto types = infer_dynamic_rnn_v2(in, options);
  DynamicRnnV2Results<Tensor> out;
  front_end.provide(table::Each<const TensorType>(types), table::Each<Tensor>(out));
  call.run([&](const Context& context) {
    if (options.return_gates) return dynamic_rnn_v2(in, out, options, context);
    const auto layer = call.packed({"weight_input", "weight_hidden", "b"},
                                   [&] { return Lstm(lstm_weights(in), lstm_options(options)); });
    (*layer)(step_inputs(in), {out.y, out.output_h, out.output_c}, {}, context);
  });
}

}  // namespace

std::vector<Schema> layer_schemas() {
  const Attribute direction{"direction", "forward"};
  const Attribute forget_bias{"forget_bias", 0.0F};
  const Attribute quantize{"quantize", ""};
  const Attribute batch_first{"batch_first", std::int64_t{0}};
  const Attribute constant{"constant_weights", std::int64_t{0}};
  Schema dynamic_rnn = schema_of(table::operator_named("dynamic_rnn_v2"));
  dynamic_rnn.attributes.push_back(constant);
  dynamic_rnn.function = dynamic_rnn_node;
  return {
      {"LSTM",
       {"x", "weight_ih", "weight_hh", "bias", "lengths", "h0", "c0", "weight_hr",
        "weight_ih_scale", "weight_hh_scale", "weight_hr_scale"},
       table::layer_named("LSTM").outputs,
       {direction, {"gate_order", "ifgo"}, forget_bias, quantize, batch_first, constant},
       lstm_node,
       true},
      {"LSTMCell",
       {"x", "h0", "c0", "weight_ih", "weight_hh", "bias", "weight_ih_scale", "weight_hh_scale"},
       table::layer_named("LSTMCell").outputs,
       {{"gate_order", "ifgo"}, quantize, constant},
       lstm_cell_node,
       true},
      {"GRU",
       {"x", "weight_ih", "weight_hh", "bias_ih", "bias_hh", "lengths", "h0", "weight_ih_scale",
        "weight_hh_scale"},
       table::layer_named("GRU").outputs,
       {direction,
        {"gate_order", "rzn"},
        {"linear_before_reset", std::int64_t{1}},
        quantize,
        batch_first,
        constant},
       gru_node,
       true},
      dynamic_rnn,
  };
}

}  // namespace onepass::ort
