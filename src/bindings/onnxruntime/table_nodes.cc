#include "bindings/onnxruntime/table_nodes.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <locale>

#include "base/names.h"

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

/// Whether the option turns outputs on and off.
bool is_switch(const table::Operator& op, std::string_view option) {
  return std::ranges::count(op.outputs, option, &table::Output::switched_by) > 0;
}

/// Converts a node's attribute to an option of each type. An empty string, or NaN, is None.
struct OptionReader {
  const Call& call;
  const table::Operator& op;
  const table::Parameter& parameter;
  std::string_view name = parameter.name;

  void operator()(ConstTensor& /*input*/) const {}
  void operator()(bool& to) const { to = is_switch(op, name) ? wants(0) : call.flag(name); }
  void operator()(std::int64_t& to) const { to = call.integer(name); }
  void operator()(double& to) const { to = call.number(name); }
  void operator()(std::string_view& to) const { to = call.text(name); }
  void operator()(Shape& to) const { to = call.choice(name, shape_named); }
  void operator()(DType& to) const { to = call.dtype(); }
  void operator()(BlockedLayout& to) const { to = call.choice(name, layout_named); }
  void operator()(Direction& to) const { to = call.choice(name, direction_named); }
  void operator()(Gate& to) const { to = call.choice(name, gate_named); }
  void operator()(QuantType& to) const { to = call.choice(name, quant_type_named); }

  void operator()(int& to) const {
    // Any value beyond these is refused like them.
    using Limits = std::numeric_limits<int>;
    to = static_cast<int>(
        std::clamp<std::int64_t>(call.integer(name), Limits::min(), Limits::max()));
  }

  void operator()(Activation& to) const {
    const bool is_none = call.text(name).empty() && !parameter.required;
    to = is_none ? Activation::kNone : call.choice(name, activation_named);
  }

  template <class T>
  void operator()(std::optional<T>& to) const {
    if (!call.text(name).empty()) (*this)(to.emplace());
  }

  void operator()(std::optional<double>& to) const {
    if (!std::isnan(call.number(name))) to = call.number(name);
  }

  void operator()(std::optional<table::OutputMask>& to) const {
    to = {wants(0), wants(1), wants(2), wants(3)};
  }

  /// Whether the node has an output on that this flag, or this entry of this mask, switches.
  bool wants(std::size_t mask_index) const {
    return std::ranges::any_of(op.outputs, [&](const table::Output& output) {
      return output.switched_by == name && output.mask_index == mask_index &&
             call.wants(output.name);
    });
  }
};

/// An option's default as an attribute's.
template <class T>
AttributeValue attribute_of(const T& value, bool required) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<std::int64_t>(value);
  } else if constexpr (std::is_same_v<T, double>) {
    return static_cast<float>(value);
  } else if constexpr (std::is_same_v<T, std::optional<double>>) {
    return std::numeric_limits<float>::quiet_NaN();
  } else if constexpr (std::is_same_v<T, std::string_view>) {
    return std::string(value);
  } else if constexpr (std::is_enum_v<T>) {
    return std::string(required || name_of(value) == "none" ? "" : name_of(value));
  } else {
    return std::string();
  }
}

/// "add_rms_norm" as "AddRmsNorm".
std::string node_name(std::string_view op) {
  std::string name;
  for (std::size_t index = 0; index < op.size(); ++index) {
    if (op[index] == '_') continue;
    const bool starts_word = index == 0 || op[index - 1] == '_';
    name += starts_word ? std::toupper(op[index], std::locale::classic()) : op[index];
  }
  return name;
}

void table_node(Call& call) {
  TableCall front_end(call);
  call.schema().op->functions.call(front_end);
}

}  // namespace

void TableCall::read(void* inputs, void* options) {
  ConstTensor& first = op_.parameters[0].input_in(inputs);
  for (const table::Parameter& parameter : op_.parameters) {
    if (!parameter.is_input()) continue;
    ConstTensor& input = parameter.input_in(inputs);
    input = call_.input(parameter.name);
    if (parameter.role == table::Role::kSameShape) broadcast(first, input);
    if (parameter.role == table::Role::kPerChannel) input = per_channel(input, first.shape);
  }
  for (const table::Parameter& parameter : op_.parameters) {
    if (!parameter.is_input()) parameter.visit(options, OptionReader{call_, op_, parameter});
  }
}

void TableCall::provide(table::Each<const TensorType> types, table::Each<Tensor> outputs) {
  for (std::size_t index = 0; index < op_.outputs.size(); ++index) {
    outputs[index] = call_.output(op_.outputs[index].name, types[index]);
  }
}

Schema schema_of(const table::Operator& op) {
  Schema schema{node_name(op.name),
                {},
                {},
                {},
                table_node,
                op.independent == table::Independent::kNothing,
                &op};
  for (const table::Output& output : op.outputs) schema.outputs.push_back(output.name);
  for (const table::Parameter& parameter : op.parameters) {
    if (parameter.is_input()) {
      schema.inputs.push_back(parameter.name);
    } else if (!is_switch(op, parameter.name)) {
      const auto convert = [&](const auto* value) {
        return attribute_of(*value, parameter.required);
      };
      schema.attributes.push_back({parameter.name, std::visit(convert, parameter.default_value)});
    }
    if (std::holds_alternative<DType*>(parameter.default_value)) {
      schema.attributes.push_back({"result_type", ""});
    }
  }
  return schema;
}

}  // namespace onepass::ort
