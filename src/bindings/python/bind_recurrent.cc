// The recurrent layers.

#include "bindings/python/layers.h"

namespace onepass::python {
namespace {

using nb::handle;

std::optional<QuantType> quantize_from(const Call& call, handle object) {
  return object.is_none() ? std::nullopt : std::optional(call.quant_type("quantize", object));
}

nb::object make_lstm(handle weight_ih, handle weight_hh, handle bias, handle weight_hr,
                     handle weight_ih_scale, handle weight_hh_scale, handle weight_hr_scale,
                     handle direction, handle gate_order, handle forget_bias, handle quantize) {
  Call call("LSTM");
  const LstmWeights weights{call.input("weight_ih", weight_ih),
                            call.input("weight_hh", weight_hh),
                            call.input("bias", bias),
                            call.input("weight_hr", weight_hr),
                            call.input("weight_ih_scale", weight_ih_scale),
                            call.input("weight_hh_scale", weight_hh_scale),
                            call.input("weight_hr_scale", weight_hr_scale)};
  return packed<Lstm>(
      weights, LstmOptions{call.choice("direction", direction, direction_named),
                           call.text("gate_order", gate_order),
                           call.number("forget_bias", forget_bias), quantize_from(call, quantize)});
}

nb::object make_gru(handle weight_ih, handle weight_hh, handle bias_ih, handle bias_hh,
                    handle weight_ih_scale, handle weight_hh_scale, handle direction,
                    handle gate_order, handle linear_before_reset, handle quantize) {
  Call call("GRU");
  const GruWeights weights{call.input("weight_ih", weight_ih),
                           call.input("weight_hh", weight_hh),
                           call.input("bias_ih", bias_ih),
                           call.input("bias_hh", bias_hh),
                           call.input("weight_ih_scale", weight_ih_scale),
                           call.input("weight_hh_scale", weight_hh_scale)};
  return packed<Gru>(weights,
                     GruOptions{call.choice("direction", direction, direction_named),
                                call.text("gate_order", gate_order), truth(linear_before_reset),
                                quantize_from(call, quantize)});
}

template <class Layer>
nb::object call_layer(handle self, handle x, handle lengths, handle h0, handle c0,
                      handle batch_first) {
  const Layer& layer = nb::cast<const Layer&>(self);
  Call call(std::is_same_v<Layer, Lstm> ? "LSTM" : "GRU");
  const RecurrentInputs in{call.input("x", x), call.integers("lengths", lengths),
                           call.input("h0", h0), call.input("c0", c0)};
  const RecurrentOptions options{truth(batch_first)};
  const auto types = layer.infer(in, options);
  const RecurrentResults<Tensor> results{call.output("y", types.y), call.output("h", types.h),
                                         call.optional_output("c", types.c)};
  call.weigh(types.y.shape.slice(0, 2), layer.packed_bytes() / kBytesPerElement);
  return call.run([&](const Context& context) { layer(in, results, options, context); });
}

template <class Layer>
nb::object int8_weights(handle self) {
  const Layer& layer = nb::cast<const Layer&>(self);
  Call call(std::is_same_v<Layer, Lstm> ? "LSTM" : "GRU");
  const auto types = layer.int8_weight_types();
  const RecurrentInt8Weights<Tensor> out{call.output("weight_ih", types.weight_ih),
                                         call.output("weight_hh", types.weight_hh),
                                         call.output("weight_hr", types.weight_hr),
                                         call.output("weight_ih_scale", types.weight_ih_scale),
                                         call.output("weight_hh_scale", types.weight_hh_scale),
                                         call.output("weight_hr_scale", types.weight_hr_scale),
                                         call.output("bias_ih", types.bias_ih),
                                         call.output("bias_hh", types.bias_hh)};
  return call.run([&](const Context& /*context*/) { layer.int8_weights(out); });
}

}  // namespace

void bind_recurrent(nb::module_& module) {
  bind_class<Lstm>(module, "PackedLSTM");
  bind_class<Gru>(module, "PackedGRU");
  define(module, "pack_lstm", make_lstm);
  define(module, "pack_gru", make_gru);
  define(module, "lstm", call_layer<Lstm>);
  define(module, "gru", call_layer<Gru>);
  define(module, "lstm_int8_weights", int8_weights<Lstm>);
  define(module, "gru_int8_weights", int8_weights<Gru>);
}

}  // namespace onepass::python
