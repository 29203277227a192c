// The recurrent nodes.

#include <array>

#include "base/scalar.h"
#include "bindings/onnxruntime/call.h"
#include "cpu/simd/line.h"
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
        options_{call.integer("batch_first") != 0},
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
        Line(state, direction, index, 0).clear(state.shape[2]);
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
                           call.integer("linear_before_reset") != 0, quantize_of(call)};
  const Steps steps(call);
  steps.run(infer_gru(weights, options, steps.inputs(), steps.options()),
            [&] { return Gru(weights, options); });
}

void dynamic_rnn_node(Call& call) {
  const DynamicRnnV2Inputs in{
      call.input("x"),     call.input("weight_input"), call.input("weight_hidden"),
      call.input("b"),     call.input("seq_length"),   call.input("init_h"),
      call.input("init_c")};
  const bool gates = call.wants("i") || call.wants("j") || call.wants("f") || call.wants("o") ||
                     call.wants("tanhc");
  const DynamicRnnV2Options options{call.text("gate_order"), call.number("forget_bias"),
                                    call.choice("direction", direction_named), quantize_of(call),
                                    gates};
  const auto types = infer_dynamic_rnn_v2(in, options);
  const DynamicRnnV2Results<Tensor> out{call.output("y", types.y),
                                        call.output("output_h", types.output_h),
                                        call.output("output_c", types.output_c),
                                        call.output("i", types.i),
                                        call.output("j", types.j),
                                        call.output("f", types.f),
                                        call.output("o", types.o),
                                        call.output("tanhc", types.tanhc)};
  call.run([&](const Context& context) {
    if (gates) return dynamic_rnn_v2(in, out, options, context);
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
  return {
      {"LSTM",
       {"x", "weight_ih", "weight_hh", "bias", "lengths", "h0", "c0", "weight_hr",
        "weight_ih_scale", "weight_hh_scale", "weight_hr_scale"},
       {"y", "h", "c"},
       {direction, {"gate_order", "ifgo"}, forget_bias, quantize, batch_first, constant},
       lstm_node,
       true},
      {"LSTMCell",
       {"x", "h0", "c0", "weight_ih", "weight_hh", "bias", "weight_ih_scale", "weight_hh_scale"},
       {"h", "c"},
       {{"gate_order", "ifgo"}, quantize, constant},
       lstm_cell_node,
       true},
      {"GRU",
       {"x", "weight_ih", "weight_hh", "bias_ih", "bias_hh", "lengths", "h0", "weight_ih_scale",
        "weight_hh_scale"},
       {"y", "h"},
       {direction,
        {"gate_order", "rzn"},
        {"linear_before_reset", std::int64_t{1}},
        quantize,
        batch_first,
        constant},
       gru_node,
       true},
      {"DynamicRnnV2",
       {"x", "weight_input", "weight_hidden", "b", "seq_length", "init_h", "init_c"},
       {"y", "output_h", "output_c", "i", "j", "f", "o", "tanhc"},
       {direction, {"gate_order", "ijfo"}, forget_bias, quantize, constant},
       dynamic_rnn_node,
       true},
  };
}

}  // namespace onepass::ort
