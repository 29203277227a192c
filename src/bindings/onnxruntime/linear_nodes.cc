// The linear layers in int8.

#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "bindings/onnxruntime/call.h"
#include "schema/convolution.h"
#include "schema/linear.h"
#include "schema/restore.h"

namespace onepass::ort {
namespace {

/// The names of one layer's inputs.
struct LayerNames {
  std::string_view weight;
  std::string_view bias;
  std::string_view weight_scale;
  std::string_view smooth_scale = "smooth_scale";
};

constexpr LayerNames kOnly{"weight", "bias", "weight_scale"};
constexpr std::array<LayerNames, QuantizedLinearGroup::kMaxLayers> kMembers{{
    {"weight1", "bias1", "weight_scale1"},
    {"weight2", "bias2", "weight_scale2"},
    {"weight3", "bias3", "weight_scale3"},
    {"weight4", "bias4", "weight_scale4"},
}};
constexpr LayerNames kUp{"up_weight", "up_bias", "up_weight_scale"};
constexpr LayerNames kDown{"down_weight", "down_bias", "down_weight_scale", "down_smooth_scale"};
constexpr LayerNames kGate{"gate_weight", "gate_bias", "gate_weight_scale"};
constexpr std::array kMlp{kUp, kDown, kGate};

/// `names`, and then each name of the layers once.
Names with_layers(Names names, std::span<const LayerNames> layers) {
  for (const LayerNames& layer : layers) {
    for (const auto name : {layer.weight, layer.bias, layer.weight_scale, layer.smooth_scale}) {
      if (std::ranges::find(names, name) == names.end()) names.push_back(name);
    }
  }
  return names;
}

QuantizedLinearWeights weights_of(Call& call, const LayerNames& names) {
  return {call.input(names.weight), call.input(names.bias), call.input(names.weight_scale),
          call.input(names.smooth_scale), call.flag("rotate")};
}

QuantizedLinearInputs rows_of(Call& call) {
  return {call.input("y"), call.input("scale"), call.input("residual")};
}

void linear_node(Call& call) {
  static const Names packed = with_layers({}, {&kOnly, 1});
  const QuantizedLinearWeights weights = weights_of(call, kOnly);
  const QuantizedLinearInputs in = rows_of(call);
  const QuantizedLinearOptions options{call.dtype(), call.activation(), call.gate()};
  const Tensor out = call.output("result", infer_quantized_linear(weights, in, options));
  call.run([&](const Context& context) {
    (*call.packed(packed, [&] { return QuantizedLinear(weights); }))(in, out, options, context);
  });
}

void group_node(Call& call) {
  static const Names packed = with_layers({}, kMembers);
  const QuantizedLinearInputs in = rows_of(call);
  const DType dtype = call.dtype();
  std::vector<QuantizedLinearWeights> members;
  QuantizedLinearGroup::Results<Tensor> out;
  for (std::size_t index = 0; index < kMembers.size(); ++index) {
    const QuantizedLinearWeights weights = weights_of(call, kMembers[index]);
    if (index > 0 && !weights.weight) {
      call.output(call.schema().outputs[index], {});
      continue;
    }
    if (members.size() != index) call.check().bad_value("its weights must be numbered from 1 on");
    members.push_back(weights);
    out[index] =
        call.output(call.schema().outputs[index], infer_quantized_linear(weights, in, {dtype}));
  }
  call.run([&](const Context& context) {
    const auto group = call.packed(packed, [&] {
      return QuantizedLinearGroup(std::vector<QuantizedLinear>(members.begin(), members.end()));
    });
    (*group)(in, out, {dtype}, context);
  });
}

void mlp_node(Call& call) {
  static const Names packed = with_layers({}, kMlp);
  const QuantizedLinearWeights up = weights_of(call, kUp);
  const QuantizedLinearWeights down = weights_of(call, kDown);
  const QuantizedLinearWeights gate = weights_of(call, kGate);
  const QuantizedLinearInputs in = rows_of(call);
  const QuantizedLinearOptions options{call.dtype(), call.choice("activation", activation_named),
                                       call.gate()};
  if (gate.weight && options.gate) call.check().bad_value("gate must be empty with a gate_weight");
  const TensorType hidden = infer_quantized_linear(up, {in.y, in.scale}, options);
  const Tensor out =
      call.output("result", infer_quantized_linear(down, {hidden, {}, in.residual}, {}));
  call.run([&](const Context& context) {
    const auto mlp = call.packed(packed, [&] {
      const QuantizedLinear first(up);
      const QuantizedLinear last(down);
      if (!gate.weight) return QuantizedMlp(first, last, options.activation, options.gate);
      return QuantizedMlp(QuantizedLinear(gate), first, last, options.activation);
    });
    (*mlp)(in, out, {options.dtype}, context);
  });
}

void convolution_node(Call& call) {
  static const Names packed = with_layers({}, {&kOnly, 1});
  const QuantizedLinearWeights weights = weights_of(call, kOnly);
  const ConstTensor x = call.input("x");
  const auto sizes = [&](std::string_view name) { return call.choice(name, shape_named); };
  const ConvolutionOptions options{sizes("kernel"), sizes("strides"), sizes("dilations"),
                                   sizes("pads"), call.activation()};
  const Tensor out = call.output(
      "result", infer_convolution(check_linear_weights(kConvolution, weights), x, options));
  call.run([&](const Context& context) {
    convolve(*call.packed(packed, [&] { return QuantizedLinear(weights); }), x, out, options,
             context);
  });
}

void restore_node(Call& call) {
  const StoredRows in{call.input("y"), call.input("scale"), call.input("smooth_scale")};
  const Tensor out = call.output("result", infer_restore_rows(in, call.dtype()));
  call.run([&](const Context& context) { restore_rows(in, out, context); });
}

}  // namespace

std::vector<Schema> linear_schemas() {
  const Attribute dtype{"dtype", ""};
  const Attribute result_type{"result_type", ""};
  const Attribute rotate{"rotate", std::int64_t{0}};
  const Attribute constant{"constant_weights", std::int64_t{0}};
  const Attribute activation{"activation", ""};
  const Attribute gate{"gate", ""};
  Names only = with_layers({"y", "scale"}, {&kOnly, 1});
  only.emplace_back("residual");
  return {
      {"QuantizedLinear",
       only,
       table::layer_named("QuantizedLinear").outputs,
       {dtype, result_type, rotate, activation, gate, constant},
       linear_node},
      {"QuantizedLinearGroup",
       with_layers({"y", "scale"}, kMembers),
       table::layer_named("QuantizedLinearGroup").outputs,
       {result_type, rotate, constant},
       group_node},
      {"QuantizedMLP",
       with_layers({"y", "scale", "residual"}, kMlp),
       table::layer_named("QuantizedMLP").outputs,
       {result_type, rotate, activation, gate, constant},
       mlp_node},
      {"QuantizedConv",
       with_layers({"x"}, {&kOnly, 1}),
       table::layer_named("QuantizedConv").outputs,
       {{"kernel", ""},
        {"strides", ""},
        {"dilations", ""},
        {"pads", ""},
        rotate,
        activation,
        constant},
       convolution_node,
       true},
      {"RestoreRows",
       {"y", "scale", "smooth_scale"},
       table::layer_named("RestoreRows").outputs,
       {result_type},
       restore_node},
  };
}

}  // namespace onepass::ort
