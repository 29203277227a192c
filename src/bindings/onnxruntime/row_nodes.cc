// The nodes without weights to pack.

#include <algorithm>
#include <sstream>

#include "bindings/onnxruntime/call.h"

namespace onepass::ort {
namespace {

/// Stretches two tensors to their common shape, as ONNX's Add and Mul do. Sizes that disagree stay,
/// for the operator to refuse.
void broadcast(ConstTensor& a, ConstTensor& b) {
  if (!b || a.shape.rank() != b.shape.rank()) return;
  for (int axis = 0; axis < a.shape.rank(); ++axis) {
    const std::int64_t first = a.shape[axis];
    const std::int64_t second = b.shape[axis];
    if (first == second || (first != 1 && second != 1)) continue;
    ConstTensor& stretched = first == 1 ? a : b;
    stretched.shape = stretched.shape.with(axis, first == 1 ? second : first);
    stretched.strides[static_cast<std::size_t>(axis)] = 0;
  }
}

int axis_of(const Call& call) {
  // Any axis beyond these is refused like them.
  return static_cast<int>(std::clamp<std::int64_t>(call.integer("axis"), -1000, 1000));
}

NormResults<Tensor> outputs_of(Call& call, const NormResults<TensorType>& types) {
  return {call.output("y", types.y), call.output("mean", types.mean),
          call.output("variance", types.variance)};
}

void layer_norm_node(Call& call) {
  const LayerNormInputs in{call.input("x"), call.input("gamma"), call.input("beta")};
  const LayerNormOptions options{call.number("epsilon"), axis_of(call),
                                 call.wants("mean") || call.wants("variance"),
                                 call.number("gamma_offset"), call.dtype()};
  const auto out = outputs_of(call, infer_layer_norm(in, options));
  call.run([&](const Context& context) { layer_norm(in, out, options, context); });
}

void rms_norm_node(Call& call) {
  const RmsNormInputs in{call.input("x"), call.input("gamma")};
  const RmsNormOptions options{call.number("epsilon"), axis_of(call), call.number("gamma_offset"),
                               call.dtype()};
  const Tensor y = call.output("y", infer_rms_norm(in, options));
  call.run([&](const Context& context) { rms_norm(in, y, options, context); });
}

template <class Inputs, class Options>
void add_norm_node(Call& call, Inputs in,
                   AddNormResults<TensorType> (*infer)(const Inputs&, const Options&),
                   void (*run)(const Inputs&, const AddNormResults<Tensor>&, const Options&,
                               const Context&)) {
  broadcast(in.x1, in.x2);
  const Options options{call.number("epsilon"), call.wants("x"), call.number("gamma_offset"),
                        call.dtype()};
  const auto types = infer(in, options);
  const AddNormResults<Tensor> out{call.output("y", types.y), call.output("x", types.x)};
  call.run([&](const Context& context) { run(in, out, options, context); });
}

void add_layer_norm_node(Call& call) {
  const AddLayerNormInputs in{call.input("x1"), call.input("x2"), call.input("gamma"),
                              call.input("beta"), call.input("bias")};
  add_norm_node(call, in, infer_add_layer_norm, add_layer_norm);
}

void add_rms_norm_node(Call& call) {
  const AddRmsNormInputs in{call.input("x1"), call.input("x2"), call.input("gamma"),
                            call.input("bias")};
  add_norm_node(call, in, infer_add_rms_norm, add_rms_norm);
}

/// A parameter that broadcasts to x as [N, C, 1, ...] or [C, 1, ...], as [N, C] or [C].
ConstTensor per_channel(const ConstTensor& given, const Shape& x) {
  if (given.shape.rank() < 2) return given;
  if (!x.has_rank()) return TensorType{given.dtype, Shape::unranked()};
  const int kept = given.shape.rank() - (x.rank() - 2);
  if (kept < 1 || kept > 2 || given.shape.slice(kept, given.shape.rank()).elements() != 1) {
    return given;
  }
  return {given.data, given.dtype,
          given.shape.slice(kept == 2 && given.shape[0] == 1 ? 1 : 0, kept)};
}

void group_norm_node(Call& call) {
  const ConstTensor x = call.input("x");
  const auto parameter = [&](std::string_view name) {
    return per_channel(call.input(name), x.shape);
  };
  const GroupNormInputs in{x, parameter("gamma"), parameter("beta"), parameter("bias")};
  const GroupNormOptions options{call.integer("num_groups"), call.number("epsilon"),
                                 call.number("gamma_offset"), call.activation(),
                                 call.wants("mean") || call.wants("variance")};
  const auto out = outputs_of(call, infer_group_norm(in, options));
  call.run([&](const Context& context) { group_norm(in, out, options, context); });
}

void gated_activation_node(Call& call) {
  GatedActivationInputs in{call.input("x"), call.input("bias"), call.input("up"),
                           call.input("up_bias")};
  broadcast(in.x, in.up);
  const GatedActivationOptions options{call.choice("activation", activation_named),
                                       call.choice("gate", gate_named)};
  const Tensor y = call.output("y", infer_gated_activation(in, options));
  call.run([&](const Context& context) { gated_activation(in, y, options, context); });
}

void bias_gate_gelu_node(Call& call) {
  const BiasGateGeluInputs in{call.input("x"), call.input("bias")};
  const Tensor y = call.output("y", infer_bias_gate_gelu(in));
  call.run([&](const Context& context) { bias_gate_gelu(in, y, context); });
}

void add_rms_norm_dynamic_quant_node(Call& call) {
  AddRmsNormDynamicQuantInputs in{call.input("x1"),
                                  call.input("x2"),
                                  call.input("gamma"),
                                  call.input("smooth_scale1"),
                                  call.input("smooth_scale2"),
                                  call.input("beta")};
  broadcast(in.x1, in.x2);
  const AddRmsNormDynamicQuantOptions options{
      call.number("epsilon"),
      call.number("gamma_offset"),
      std::array{call.wants("y1") || call.wants("scale1"), call.wants("y2") || call.wants("scale2"),
                 call.wants("y3"), call.wants("y4")},
      call.choice("dst_type", quant_type_named),
      call.number("min_scale"),
      call.integer("rotate") != 0};
  const auto types = infer_add_rms_norm_dynamic_quant(in, options);
  const AddRmsNormDynamicQuantResults<Tensor> out{
      call.output("y1", types.y1),        call.output("y2", types.y2),
      call.output("y3", types.y3),        call.output("y4", types.y4),
      call.output("x", types.x),          call.output("scale1", types.scale1),
      call.output("scale2", types.scale2)};
  call.run([&](const Context& context) { add_rms_norm_dynamic_quant(in, out, options, context); });
}

void dynamic_quant_node(Call& call) {
  const DynamicQuantInputs in{call.input("x"), call.input("smooth_scale")};
  const DynamicQuantOptions options{call.choice("dst_type", quant_type_named),
                                    call.integer("rotate") != 0};
  const auto types = infer_dynamic_quant(in, options);
  const DynamicQuantResults<Tensor> out{call.output("y", types.y),
                                        call.output("scale", types.scale)};
  call.run([&](const Context& context) { dynamic_quant(in, out, options, context); });
}

void add_layer_norm_dynamic_quant_node(Call& call) {
  AddLayerNormDynamicQuantInputs in{call.input("x1"), call.input("x2"), call.input("gamma"),
                                    call.input("beta"), call.input("smooth_scale")};
  broadcast(in.x1, in.x2);
  const AddLayerNormDynamicQuantOptions options{
      call.number("epsilon"), call.wants("normalized"), call.wants("x"),
      call.choice("dst_type", quant_type_named), call.integer("rotate") != 0};
  const auto types = infer_add_layer_norm_dynamic_quant(in, options);
  const AddLayerNormDynamicQuantResults<Tensor> out{
      call.output("y", types.y), call.output("scale", types.scale),
      call.output("normalized", types.normalized), call.output("x", types.x)};
  call.run(
      [&](const Context& context) { add_layer_norm_dynamic_quant(in, out, options, context); });
}

void activation_dynamic_quant_node(Call& call) {
  ActivationDynamicQuantInputs in{call.input("x"), call.input("bias"), call.input("up"),
                                  call.input("up_bias"), call.input("smooth_scale")};
  broadcast(in.x, in.up);
  const ActivationDynamicQuantOptions options{
      call.choice("activation", activation_named), call.gate(),
      call.choice("dst_type", quant_type_named), call.integer("rotate") != 0};
  const auto types = infer_activation_dynamic_quant(in, options);
  const DynamicQuantResults<Tensor> out{call.output("y", types.y),
                                        call.output("scale", types.scale)};
  call.run([&](const Context& context) { activation_dynamic_quant(in, out, options, context); });
}

void dequantize_node(Call& call) {
  const DequantizeInputs in{call.input("y"), call.input("scale")};
  DequantizeOptions options;
  if (!call.text("src_type").empty()) options.src_type = call.choice("src_type", quant_type_named);
  const Tensor x = call.output("x", infer_dequantize(in, options));
  call.run([&](const Context& context) { dequantize(in, x, options, context); });
}

void to_layout_node(Call& call) {
  const ConstTensor x = call.input("x");
  const BlockedLayout layout = call.choice("layout", layout_named);
  const Tensor y = call.output("y", infer_to_layout(x, layout));
  call.run([&](const Context& context) { to_layout(x, y, layout, context); });
}

Shape shape_named(std::string_view text) {
  std::istringstream sizes{std::string(text)};
  Shape shape;
  for (std::int64_t size = 0; sizes >> size && size >= 0;) {
    shape.push_back(size);
    if (sizes.eof()) return shape;
  }
  fail(Error::Kind::kValue, "must be sizes with spaces between them, got '", text, "'");
}

void from_layout_node(Call& call) {
  const ConstTensor x = call.input("x");
  const BlockedLayout layout = call.choice("layout", layout_named);
  const Tensor y =
      call.output("y", infer_from_layout(x, layout, call.choice("shape", shape_named)));
  call.run([&](const Context& context) { from_layout(x, y, layout, context); });
}

}  // namespace

std::vector<Schema> row_schemas() {
  const Attribute layer_epsilon{"epsilon", 1e-5F};
  const Attribute rms_epsilon{"epsilon", 1e-6F};
  const Attribute axis{"axis", std::int64_t{-1}};
  const Attribute offset{"gamma_offset", 0.0F};
  const Attribute dtype{"dtype", ""};
  const Attribute result_type{"result_type", ""};
  const Attribute dst_type{"dst_type", "int8"};
  const Attribute activation{"activation", ""};
  const Attribute rotate{"rotate", std::int64_t{0}};
  const Attribute layout{"layout", ""};
  return {
      {"LayerNorm",
       {"x", "gamma", "beta"},
       {"y", "mean", "variance"},
       {layer_epsilon, axis, offset, dtype, result_type},
       layer_norm_node},
      {"RmsNorm",
       {"x", "gamma"},
       {"y"},
       {rms_epsilon, axis, offset, dtype, result_type},
       rms_norm_node},
      {"AddLayerNorm",
       {"x1", "x2", "gamma", "beta", "bias"},
       {"y", "x"},
       {layer_epsilon, offset, dtype, result_type},
       add_layer_norm_node},
      {"AddRmsNorm",
       {"x1", "x2", "gamma", "bias"},
       {"y", "x"},
       {rms_epsilon, offset, dtype, result_type},
       add_rms_norm_node},
      {"GroupNorm",
       {"x", "gamma", "beta", "bias"},
       {"y", "mean", "variance"},
       {{"num_groups", std::int64_t{0}}, layer_epsilon, offset, activation},
       group_norm_node},
      {"GatedActivation",
       {"x", "bias", "up", "up_bias"},
       {"y"},
       {activation, {"gate", "first"}},
       gated_activation_node},
      {"BiasGateGelu", {"x", "bias"}, {"y"}, {}, bias_gate_gelu_node},
      {"AddRmsNormDynamicQuant",
       {"x1", "x2", "gamma", "smooth_scale1", "smooth_scale2", "beta"},
       {"y1", "y2", "y3", "y4", "x", "scale1", "scale2"},
       {rms_epsilon, offset, dst_type, {"min_scale", 0.0F}, rotate},
       add_rms_norm_dynamic_quant_node},
      {"DynamicQuant",
       {"x", "smooth_scale"},
       {"y", "scale"},
       {dst_type, rotate},
       dynamic_quant_node},
      {"AddLayerNormDynamicQuant",
       {"x1", "x2", "gamma", "beta", "smooth_scale"},
       {"y", "scale", "normalized", "x"},
       {layer_epsilon, dst_type, rotate},
       add_layer_norm_dynamic_quant_node},
      {"ActivationDynamicQuant",
       {"x", "bias", "up", "up_bias", "smooth_scale"},
       {"y", "scale"},
       {activation, {"gate", ""}, dst_type, rotate},
       activation_dynamic_quant_node},
      {"Dequantize", {"y", "scale"}, {"x"}, {{"src_type", ""}}, dequantize_node},
      {"ToLayout", {"x"}, {"y"}, {layout}, to_layout_node, true},
      {"FromLayout", {"x"}, {"y"}, {layout, {"shape", ""}}, from_layout_node, true},
  };
}

}  // namespace onepass::ort
