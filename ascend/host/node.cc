#include "host/node.h"

#include <map>
#include <span>

#include "base/checker.h"
#include "kernels/tiling.h"
#include "schema/table.h"

namespace onepass::ascend::graph {
namespace {

TensorType type_of(const Checker& check, std::string_view name, const Description& given) {
  const auto* const known = std::ranges::find(kTypes, given.type, &std::pair<Type, DType>::first);
  if (known == kTypes.end()) check.bad_type(name, " must not have the type number ", given.type);
  return {known->second,
          given.sizes == Sizes{kUnknownRank} ? Shape::unranked() : Shape(given.sizes)};
}

const Value& value_of(const Node& node, std::size_t index) {
  return index < node.attributes.size() ? node.attributes[index]
                                        : node.signature->attributes[index].usual;
}

/// Converts an attribute to an option of each type. An empty string or list leaves the default.
struct OptionReader {
  const Checker& check;
  std::string_view name;
  const Value& value;

  const std::string& text() const { return std::get<std::string>(value); }

  void operator()(bool& to) const { to = std::get<bool>(value); }
  void operator()(std::int64_t& to) const { to = std::get<std::int64_t>(value); }
  void operator()(int& to) const {
    to = static_cast<int>(
        std::clamp<std::int64_t>(std::get<std::int64_t>(value), INT32_MIN, INT32_MAX));
  }
  void operator()(double& to) const { to = std::get<float>(value); }
  void operator()(std::string_view& to) const { to = text(); }
  void operator()(Direction& to) const { to = direction_named(text()); }
  void operator()(QuantType& to) const {
    to = quant_type_named(join(std::get<std::int64_t>(value)));
  }
  void operator()(Activation& to) const {
    if (!text().empty()) to = activation_named(text());
  }
  void operator()(std::optional<QuantType>& to) const {
    if (!text().empty()) to = quant_type_named(text());
  }
  void operator()(std::optional<table::OutputMask>& to) const {
    const auto& flags = std::get<std::vector<bool>>(value);
    if (flags.empty()) return;
    if (flags.size() != 4)
      check.bad_value(name, " must be empty or have 4 flags, got ", flags.size());
    to = {flags[0], flags[1], flags[2], flags[3]};
  }
  template <class Other>
  void operator()(Other& /*to*/) const {
    check.bad_value("a graph cannot set ", name);
  }
};

/// The structures of one call, by their addresses.
struct Arguments {
  const void* inputs;
  const void* outputs;
  const void* options;
};

template <class Inputs, class Results, class Options>
void call_with(void (*run)(const Inputs&, const Results&, const Options&, const Device&),
               const Arguments& all, const Device& device) {
  run(*static_cast<const Inputs*>(all.inputs), *static_cast<const Results*>(all.outputs),
      *static_cast<const Options*>(all.options), device);
}

void plan_gate(const BiasGateGeluInputs& in, const Tensor& y, const table::NoOptions& /*options*/,
               const Device& device) {
  bias_gate_gelu(in, y, device);
}

template <auto kRun>
void plan_with(const Arguments& all, const Device& device) {
  call_with(kRun, all, device);
}

/// Infers through the table, and with a device also plans.
class NodeCall final : public table::FrontEnd {
 public:
  NodeCall(const Node& node, const Device* device)
      : node_(node), op_(table::operator_named(node.signature->entry)), device_(device) {
    op_.functions.call(*this);
  }

  void read(void* inputs, void* options) override {
    const Signature& signature = *node_.signature;
    const Checker check(signature.type);
    const auto parameter = [&](std::string_view name) -> const table::Parameter& {
      return *std::ranges::find(op_.parameters, name, &table::Parameter::name);
    };
    for (std::size_t index = 0; index < node_.inputs.size(); ++index) {
      const char* const name = signature.inputs.at(index).name;
      if (const auto& given = node_.inputs[index])
        parameter(name).input_in(inputs) = type_of(check, name, *given);
    }
    for (std::size_t index = 0; index < signature.attributes.size(); ++index) {
      const char* const name = signature.attributes[index].name;
      parameter(name).visit(options, OptionReader{check, name, value_of(node_, index)});
    }
    arguments_ = {inputs, nullptr, options};
  }

  void provide(table::Each<const TensorType> inferred, table::Each<Tensor> outputs) override {
    for (std::size_t index = 0; index < op_.outputs.size(); ++index) {
      outputs[index] = types.emplace_back(inferred[index]);
    }
    arguments_.outputs = &outputs[0];
  }

  void run(FunctionRef<const Context&> /*on_the_cpu*/) override {
    static const std::map<std::string_view, void (*)(const Arguments&, const Device&)> planners{
        {"add_rms_norm_dynamic_quant", plan_with<ascend::add_rms_norm_dynamic_quant>},
        {"layer_norm", plan_with<ascend::layer_norm>},
        {"group_norm", plan_with<ascend::group_norm>},
        {"bias_gate_gelu", plan_with<plan_gate>},
        {"dynamic_rnn_v2", plan_with<ascend::dynamic_rnn_v2>}};
    if (device_ != nullptr) planners.at(op_.name)(arguments_, *device_);
  }

  std::vector<TensorType> types;

 private:
  const Node& node_;
  const table::Operator& op_;
  const Device* device_;
  Arguments arguments_{};
};

}  // namespace

std::vector<int> output_types(const Node& node) {
  const Signature& signature = *node.signature;
  const Checker check(signature.type);
  const std::optional<Description>& first = node.inputs.at(0);
  if (!first) check.bad_value(signature.inputs[0].name, " must be given");
  Typing typing{first->type};
  for (std::size_t index = 0; index < signature.attributes.size(); ++index) {
    if (std::string_view(signature.attributes[index].name) != "dst_type") continue;
    QuantType type{};
    OptionReader{check, "dst_type", value_of(node, index)}(type);
    typing.quantized = static_cast<int>(type);
  }
  std::vector<int> types(signature.outputs.size());
  std::ranges::transform(signature.outputs, types.begin(),
                         [&](const Port& port) { return typing.of(port); });
  return types;
}

std::vector<Description> infer(const Node& node) {
  const std::vector<TensorType> inferred = NodeCall(node, nullptr).types;
  const std::vector<int> types = output_types(node);
  // The rank of the quantizer's gamma decides that of its scales.
  const bool is_open = node.signature->outputs[0].kind == Kind::kQuantized &&
                       node.inputs[2].value_or(Description()).sizes == Sizes{kUnknownRank};
  std::vector<Description> outputs;
  for (std::size_t index = 0; index < types.size(); ++index) {
    const Port& port = node.signature->outputs[index];
    Shape shape = inferred[index] ? inferred[index].shape : Shape{1};
    // A graph counts int4 values, and the table their bytes.
    const bool is_packed = inferred[index] && types[index] == static_cast<int>(QuantType::kInt4);
    if (is_packed && shape[-1] != kUnknown) shape = shape.with(-1, 2 * shape[-1]);
    if (inferred[index] && is_open && std::string_view(port.name).starts_with("scale"))
      shape = Shape::unranked();
    outputs.push_back(
        {types[index], shape.has_rank() ? Sizes(shape.begin(), shape.end()) : Sizes{kUnknownRank}});
  }
  return outputs;
}

Tiling tile(const Node& node, Device device) {
  Plan plan;
  std::vector<std::byte> data;
  device.plan_only = &plan;
  device.tiling = &data;
  const NodeCall call(node, &device);
  const int key = plan.tasks == 0                         ? kernel::kNothing
                  : plan.strategy == Strategy::kSingleRow ? kernel::kSingleRow
                  : plan.strategy == Strategy::kSliceD    ? kernel::kSliceD
                                                          : kernel::kNormal;
  return {key, std::max(plan.tasks, 1),
          static_cast<std::size_t>(device.chip->reserved_bytes) + plan.scratch_bytes,
          std::move(data)};
}

}  // namespace onepass::ascend::graph
