// The int8 linear layers.

#include <vector>

#include "bindings/python/layers.h"
#include "cpu/linear/experts.h"
#include "schema/convolution.h"

namespace onepass::python {
namespace {

using nb::handle;

nb::object make_linear(handle weight, handle bias, handle weight_scale, handle smooth_scale,
                       handle rotate, handle weights) {
  Call call("QuantizedLinear");
  return packed<QuantizedLinear>(QuantizedLinearWeights{
      call.input("weight", weight), call.input("bias", bias),
      call.input("weight_scale", weight_scale), call.input("smooth_scale", smooth_scale),
      truth(rotate), call.choice("weights", weights, weight_format_named)});
}

const QuantizedLinear& linear_of(handle object) { return nb::cast<const QuantizedLinear&>(object); }

nb::object make_group(handle layers) {
  std::vector<QuantizedLinear> members;
  for (const handle layer : layers) members.push_back(linear_of(layer));
  return nb::cast(QuantizedLinearGroup(members));
}

/// `gate` is a layer, the name of a half, or None.
nb::object make_mlp(handle up, handle down, handle activation, handle gate) {
  const Call call("QuantizedMLP");
  const Activation function = call.choice("activation", activation, activation_named);
  if (nb::isinstance<QuantizedLinear>(gate)) {
    return nb::cast(QuantizedMlp(linear_of(gate), linear_of(up), linear_of(down), function));
  }
  return nb::cast(QuantizedMlp(linear_of(up), linear_of(down), function,
                               call.optional_choice("gate", gate, gate_named)));
}

QuantizedLinearInputs inputs_of(Call& call, handle y, handle scale, handle residual,
                                std::int64_t packed_bytes) {
  const QuantizedLinearInputs in{call.input("y", y), call.input("scale", scale),
                                 call.input("residual", residual)};
  if (in.y.shape.rank() > 0) {
    call.weigh(in.y.shape.slice(0, in.y.shape.rank() - 1), packed_bytes / kBytesPerElement);
  }
  return in;
}

nb::object call_linear(handle self, handle y, handle scale, handle residual, handle dtype,
                       handle activation, handle gate) {
  const QuantizedLinear& layer = linear_of(self);
  Call call("QuantizedLinear");
  const QuantizedLinearInputs in = inputs_of(call, y, scale, residual, layer.packed_bytes());
  const QuantizedLinearOptions options{
      call.dtype("dtype", dtype),
      call.optional_choice("activation", activation, activation_named).value_or(Activation::kNone),
      call.optional_choice("gate", gate, gate_named)};
  const Tensor result = call.output("result", layer.infer(in, options));
  return call.run([&](const Context& context) { layer(in, result, options, context); });
}

nb::object call_group(handle self, handle y, handle scale, handle dtype) {
  const auto& group = nb::cast<const QuantizedLinearGroup&>(self);
  Call call("QuantizedLinearGroup");
  const QuantizedLinearInputs in = inputs_of(call, y, scale, nb::none(), group.packed_bytes());
  const ResultOptions options{call.dtype("dtype", dtype)};
  const auto types = group.infer(in, options);
  QuantizedLinearGroup::Results<Tensor> results;
  for (std::size_t index = 0; index < types.size(); ++index) {
    results[index] = call.optional_output("result", types[index]);
  }
  const nb::object result =
      call.run([&](const Context& context) { group(in, results, options, context); });
  return nb::isinstance<nb::tuple>(result) ? result : nb::make_tuple(result);
}

nb::object call_mlp(handle self, handle y, handle scale, handle residual, handle dtype) {
  const auto& mlp = nb::cast<const QuantizedMlp&>(self);
  Call call("QuantizedMLP");
  const QuantizedLinearInputs in = inputs_of(call, y, scale, residual, mlp.packed_bytes());
  const ResultOptions options{call.dtype("dtype", dtype)};
  const Tensor result = call.output("result", mlp.infer(in, options));
  return call.run([&](const Context& context) { mlp(in, result, options, context); });
}

nb::object call_convolution(handle self, handle x, handle kernel, handle strides, handle dilations,
                            handle pads, handle activation) {
  const QuantizedLinear& layer = linear_of(self);
  Call call(kConvolution.op());
  const ConstTensor input = call.input("x", x);
  const ConvolutionOptions options{
      call.shape("kernel", kernel), call.shape("strides", strides),
      call.shape("dilations", dilations), call.shape("pads", pads),
      call.optional_choice("activation", activation, activation_named).value_or(Activation::kNone)};
  const TensorType type = infer_convolution(layer.int8_weight_types().weight.shape, input, options);
  const Tensor result = call.output("result", type);
  call.weigh(type.shape.with(1, 1), layer.packed_bytes() / kBytesPerElement);
  return call.run(
      [&](const Context& context) { convolve(layer, input, result, options, context); });
}

nb::object make_experts(handle mlps) {
  std::vector<QuantizedMlp> members;
  for (const handle mlp : mlps) members.push_back(nb::cast<const QuantizedMlp&>(mlp));
  return nb::cast(Experts(std::move(members)));
}

nb::object call_experts(handle self, handle x, handle indices, handle weights) {
  const auto& experts = nb::cast<const Experts&>(self);
  Call call(kExperts.op());
  const RoutedTokens in{call.input("x", x), call.input("indices", indices),
                        call.input("weights", weights)};
  const Tensor result = call.output("result", experts.infer(in));
  call.weigh({in.x.shape[0]}, experts.packed_bytes() / kBytesPerElement);
  return call.run([&](const Context& context) { experts(in, result, context); });
}

nb::object linear_weights(handle self, handle in_int4) {
  const QuantizedLinear& layer = linear_of(self);
  Call call("QuantizedLinear");
  const bool int4 = truth(in_int4);
  const auto types = int4 ? layer.int4_weight_types() : layer.int8_weight_types();
  const LinearInt8Weights<Tensor> out{call.output("weight", types.weight),
                                      call.output("bias", types.bias),
                                      call.output("weight_scale", types.weight_scale),
                                      call.output("smooth_scale", types.smooth_scale)};
  return call.run([&](const Context& /*context*/) {
    int4 ? layer.int4_weights(out) : layer.int8_weights(out);
  });
}

nb::object dequantized_weight(handle self) {
  const QuantizedLinear& layer = linear_of(self);
  Call call("QuantizedLinear");
  const Tensor out =
      call.output("weight", {DType::kFloat32, layer.int8_weight_types().weight.shape});
  return call.run([&](const Context& /*context*/) { layer.dequantized_weight(out); });
}

}  // namespace

void bind_linear(nb::module_& module) {
  bind_class<QuantizedLinear>(module, "PackedLinear");
  bind_class<QuantizedLinearGroup>(module, "PackedLinearGroup");
  bind_class<QuantizedMlp>(module, "PackedMLP");
  define(module, "pack_linear", make_linear);
  define(module, "pack_linear_group", make_group);
  define(module, "pack_mlp", make_mlp);
  define(module, "quantized_linear", call_linear);
  define(module, "quantized_linear_group", call_group);
  define(module, "quantized_mlp", call_mlp);
  define(module, "quantized_convolution", call_convolution);
  define(module, "dequantized_weight", dequantized_weight);
  define(module, "linear_weights", linear_weights);
  module.def("is_int4",
             [](const QuantizedLinear& layer) { return layer.format() == WeightFormat::kInt4; });
  bind_class<Experts>(module, "PackedExperts");
  define(module, "pack_experts", make_experts);
  define(module, "experts", call_experts);
}

}  // namespace onepass::python
