// The operators that hold packed weights, and dynamic_rnn_v2.

#include "python/call.h"

namespace onepass::python {
namespace {

using nb::handle;

/// Bytes of weights that a row takes as long to multiply by as a norm takes for one element.
constexpr std::int64_t kBytesPerElement = 16;

std::optional<QuantType> quantize_from(const Call& call, handle object) {
  return object.is_none() ? std::nullopt : std::optional(call.quant_type("quantize", object));
}

/// Packs without the GIL.
template <class Layer, class... Args>
nb::object packed(const Args&... args) {
  std::optional<Layer> layer;
  {
    const WithoutGil released;
    layer.emplace(args...);
  }
  return nb::cast(std::move(*layer));
}

nb::object make_lstm(handle weight_ih, handle weight_hh, handle bias, handle weight_hr,
                     handle direction, handle gate_order, handle forget_bias, handle quantize) {
  Call call("LSTM");
  const LstmWeights weights{call.input("weight_ih", weight_ih), call.input("weight_hh", weight_hh),
                            call.input("bias", bias), call.input("weight_hr", weight_hr)};
  return packed<Lstm>(
      weights, LstmOptions{call.choice("direction", direction, direction_named),
                           call.text("gate_order", gate_order),
                           call.number("forget_bias", forget_bias), quantize_from(call, quantize)});
}

nb::object make_gru(handle weight_ih, handle weight_hh, handle bias_ih, handle bias_hh,
                    handle direction, handle gate_order, handle linear_before_reset,
                    handle quantize) {
  Call call("GRU");
  const GruWeights weights{call.input("weight_ih", weight_ih), call.input("weight_hh", weight_hh),
                           call.input("bias_ih", bias_ih), call.input("bias_hh", bias_hh)};
  return packed<Gru>(weights,
                     GruOptions{call.choice("direction", direction, direction_named),
                                call.text("gate_order", gate_order), truth(linear_before_reset),
                                quantize_from(call, quantize)});
}

nb::object make_linear(handle weight, handle bias) {
  Call call("QuantizedLinear");
  return packed<QuantizedLinear>(
      QuantizedLinearWeights{call.input("weight", weight), call.input("bias", bias)});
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

nb::object call_linear(handle self, handle y, handle scale, handle dtype) {
  const auto& layer = nb::cast<const QuantizedLinear&>(self);
  Call call("QuantizedLinear");
  const QuantizedLinearInputs in{call.input("y", y), call.input("scale", scale)};
  const QuantizedLinearOptions options{call.dtype("dtype", dtype)};
  const Tensor result = call.output("result", layer.infer(in, options));
  call.weigh(in.scale.shape, layer.packed_bytes() / kBytesPerElement);
  return call.run([&](const Context& context) { layer(in, result, options, context); });
}

nb::object call_dynamic_rnn(handle x, handle weight_input, handle weight_hidden, handle b,
                            handle seq_length, handle init_h, handle init_c, handle gate_order,
                            handle forget_bias, handle direction, handle quantize,
                            handle return_gates) {
  Call call("dynamic_rnn_v2");
  const DynamicRnnV2Inputs in{call.input("x", x),
                              call.input("weight_input", weight_input),
                              call.input("weight_hidden", weight_hidden),
                              call.input("b", b),
                              call.integers("seq_length", seq_length),
                              call.input("init_h", init_h),
                              call.input("init_c", init_c)};
  const DynamicRnnV2Options options{call.text("gate_order", gate_order),
                                    call.number("forget_bias", forget_bias),
                                    call.choice("direction", direction, direction_named),
                                    quantize_from(call, quantize), truth(return_gates)};
  const auto types = infer_dynamic_rnn_v2(in, options);
  const DynamicRnnV2Results<Tensor> results{call.output("y", types.y),
                                            call.output("output_h", types.output_h),
                                            call.output("output_c", types.output_c),
                                            call.output("i", types.i),
                                            call.output("j", types.j),
                                            call.output("f", types.f),
                                            call.output("o", types.o),
                                            call.output("tanhc", types.tanhc)};
  call.weigh(types.y.shape.slice(0, 2), in.weight_hidden.shape.elements());
  return call.run([&](const Context& context) { dynamic_rnn_v2(in, results, options, context); });
}

template <class Layer>
void bind_class(nb::module_& module, const char* name) {
  nb::class_<Layer>(module, name).def_prop_ro("packed_bytes", [](const Layer& layer) {
    return layer.packed_bytes();
  });
}

}  // namespace

void bind_recurrent(nb::module_& module) {
  bind_class<Lstm>(module, "PackedLSTM");
  bind_class<Gru>(module, "PackedGRU");
  bind_class<QuantizedLinear>(module, "PackedLinear");
  define(module, "pack_lstm", make_lstm);
  define(module, "pack_gru", make_gru);
  define(module, "pack_linear", make_linear);
  define(module, "lstm", call_layer<Lstm>);
  define(module, "gru", call_layer<Gru>);
  define(module, "quantized_linear", call_linear);
  define_operator<call_dynamic_rnn>(module, "dynamic_rnn_v2");
}

}  // namespace onepass::python
