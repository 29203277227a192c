// A transformer layer in int8, for onepass.torch.

#include <utility>

#include "bindings/python/layers.h"
#include "cpu/transformer/transformer_layer.h"

namespace onepass::python {
namespace {

using nb::handle;

/// `heads` is (num_heads, num_kv_heads, scale, causal), and `norms` has (is_rms, epsilon,
/// gamma_offset) for each.
nb::object make_layer(handle projections, handle output, handle mlp, handle heads,
                      handle norm_first, handle norms) {
  const auto kind = [](handle norm) {
    return NormKind{truth(norm[0]), nb::cast<double>(norm[1]), nb::cast<double>(norm[2])};
  };
  const AttentionOptions attention{nb::cast<int>(heads[0]), nb::cast<int>(heads[1]),
                                   nb::cast<double>(heads[2]), truth(heads[3])};
  return nb::cast(
      TransformerLayer(nb::cast<const QuantizedLinearGroup&>(projections),
                       nb::cast<const QuantizedLinear&>(output), nb::cast<const QuantizedMlp&>(mlp),
                       {attention, truth(norm_first), {kind(norms[0]), kind(norms[1])}}));
}

/// `norms` has the gamma and the beta of each. Also returns the types of q, k and v.
std::pair<TransformerInputs, Projections<TensorType>> inputs_of(Call& call,
                                                                const TransformerLayer& layer,
                                                                handle x, handle norms) {
  const TransformerInputs in{call.input("x", x),
                             {call.input("gamma", norms[0]), call.input("gamma", norms[2])},
                             {call.input("beta", norms[1]), call.input("beta", norms[3])}};
  const Projections<TensorType> types = layer.infer_projections(in.x);
  call.weigh(in.x.shape.slice(0, in.x.shape.rank() - 1), layer.packed_bytes() / kBytesPerElement);
  return {in, types};
}

/// Between [B, S, H, D] and a cache's [B, H, S, D].
template <class View>
View swap_tokens_and_heads(View view) {
  kTransformer.matches({"what a cache holds", view}, {kUnknown, kUnknown, kUnknown, kUnknown});
  view.shape = view.shape.with(1, view.shape[2]).with(2, view.shape[1]);
  std::swap(view.strides[1], view.strides[2]);
  return view;
}

nb::object call_transformer(handle self, handle x, handle norms, handle lengths, handle bias,
                            handle positions, handle cos, handle sin) {
  const auto& layer = nb::cast<const TransformerLayer&>(self);
  Call call(kTransformer.op());
  TransformerInputs in = inputs_of(call, layer, x, norms).first;
  in.lengths = call.input("lengths", lengths);
  in.bias = call.input("bias", bias);
  in.positions = call.input("positions", positions);
  in.cos = call.input("cos", cos);
  in.sin = call.input("sin", sin);
  const Tensor y = call.output("y", in.x);
  return call.run([&](const Context& context) { layer(in, y, context); });
}

/// Returns q, and then k and v as a cache takes them.
nb::object call_project(handle self, handle x, handle norms, handle cos, handle sin) {
  const auto& layer = nb::cast<const TransformerLayer&>(self);
  Call call(kTransformer.op());
  auto [in, types] = inputs_of(call, layer, x, norms);
  in.cos = call.input("cos", cos);
  in.sin = call.input("sin", sin);
  Projections<Tensor> out{call.output("q", types[0])};
  const std::int64_t heads = types[1].shape[-1] / layer.head_size();
  for (std::size_t index = 1; index < 3; ++index) {
    const auto& [dtype, shape] = types[index];
    const Tensor cached =
        swap_tokens_and_heads(Tensor({dtype, {shape[0], shape[1], heads, shape[-1] / heads}}));
    out[index] = {call.output("k and v", cached, cached.strides).data, types[index]};
  }
  return call.run([&, &given = in](const Context& context) { layer.project(given, out, context); });
}

nb::object call_finish(handle self, handle x, handle norms, handle q, handle k, handle v,
                       handle bias) {
  const auto& layer = nb::cast<const TransformerLayer&>(self);
  Call call(kTransformer.op());
  TransformerInputs in = inputs_of(call, layer, x, norms).first;
  in.bias = call.input("bias", bias);
  const Projections<ConstTensor> given{call.input("q", q),
                                       swap_tokens_and_heads(call.input("k", k)),
                                       swap_tokens_and_heads(call.input("v", v))};
  const Tensor y = call.output("y", in.x);
  return call.run([&](const Context& context) { layer.finish(in, given, y, context); });
}

}  // namespace

void bind_transformer(nb::module_& module) {
  bind_class<TransformerLayer>(module, "PackedTransformerLayer");
  define(module, "pack_transformer_layer", make_layer);
  define(module, "transformer_layer", call_transformer);
  define(module, "transformer_project", call_project);
  define(module, "transformer_finish", call_finish);
}

}  // namespace onepass::python
