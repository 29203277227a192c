// One function for each operator of the table, and the table itself as Python data.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <deque>
#include <string>

#include "base/names.h"
#include "bindings/python/call.h"
#include "schema/table.h"

namespace onepass::python {
namespace {

using table::Operator;
using table::Parameter;
using table::Role;

/// Multiplications in a product that take as long as a norm takes for one element.
constexpr std::int64_t kProductsPerElement = 16;

/// Converts one argument to an option of each type.
struct OptionReader {
  const Call& call;
  const Parameter& parameter;
  nb::handle given;
  std::string_view name = parameter.name;

  void operator()(ConstTensor& /*input*/) const {}
  void operator()(bool& to) const { to = truth(given); }
  void operator()(int& to) const { to = call.integer(name, given); }
  void operator()(std::int64_t& to) const { to = call.size(name, given); }
  void operator()(double& to) const { to = call.number(name, given); }
  void operator()(std::string_view& to) const { to = call.text(name, given); }
  void operator()(Shape& to) const { to = call.shape(name, given); }
  void operator()(DType& to) const { to = call.dtype(name, given); }
  void operator()(BlockedLayout& to) const { to = call.choice(name, given, layout_named); }
  void operator()(Direction& to) const { to = call.choice(name, given, direction_named); }
  void operator()(Gate& to) const { to = call.choice(name, given, gate_named); }
  void operator()(QuantType& to) const { to = call.quant_type(name, given); }

  void operator()(Activation& to) const {
    const bool is_none = given.is_none() && !parameter.required;
    to = is_none ? Activation::kNone : call.choice(name, given, activation_named);
  }

  template <class T>
  void operator()(std::optional<T>& to) const {
    if (!given.is_none()) (*this)(to.emplace());
  }

  /// An empty sequence is no mask.
  void operator()(std::optional<table::OutputMask>& to) const {
    if (given.is_none()) return;
    if (PySequence_Check(given.ptr()) == 0 || nb::isinstance<nb::str>(given)) {
      call.check().bad_type(name, " must be a sequence of four booleans, got ",
                            nb::repr(given).c_str());
    }
    const std::size_t length = nb::len(given);
    if (length == 0) return;
    table::OutputMask& mask = to.emplace();
    if (length != mask.size())
      call.check().bad_value(name, " must hold four booleans, got ", length);
    for (std::size_t index = 0; index < length; ++index) mask[index] = truth(given[index]);
  }
};

/// A call with the operator's first so many parameters; the others keep their defaults.
class TableCall final : public table::FrontEnd {
 public:
  TableCall(const Operator& op, Arguments given, nb::handle out)
      : op_(op), given_(given), call_(op.name, out) {}

  void read(void* inputs, void* options) override {
    for (std::size_t index = 0; index < given_.size(); ++index) {
      const Parameter& parameter = op_.parameters[index];
      if (!parameter.is_input() || given_[index] == Py_None) continue;
      ConstTensor& input = parameter.input_in(inputs);
      construct(input, [&] {
        return parameter.role == Role::kLengths ? call_.integers(parameter.name, given_[index])
                                                : call_.input(parameter.name, given_[index]);
      });
      if (parameter.role == Role::kWeights) weights_ = input.shape.elements();
      if (parameter.role == Role::kKeys) weights_ = input.shape.elements() / kProductsPerElement;
    }
    first_ = &op_.parameters[0].input_in(inputs);
    for (std::size_t index = 0; index < given_.size(); ++index) {
      const Parameter& parameter = op_.parameters[index];
      if (parameter.is_input()) continue;
      parameter.visit(options, OptionReader{call_, parameter, given_[index]});
    }
  }

  void provide(table::Each<const TensorType> types, table::Each<Tensor> outputs) override {
    for (std::size_t index = 0; index < op_.outputs.size(); ++index) {
      if (op_.omits_outputs && !types[index]) continue;
      const std::string_view name = op_.outputs[index].name;
      construct(outputs[index], [&] {
        return index == 0 && op_.strides != nullptr
                   ? call_.output(name, types[index], op_.strides(*first_))
                   : call_.output(name, types[index]);
      });
    }
    const Shape& shape = types[0].shape;
    if (weights_ > 0) call_.weigh(shape.slice(0, shape.rank() - 1), weights_);
  }

  void run(FunctionRef<const Context&> body) override { results_ = call_.run(body); }

  nb::object results() { return std::move(results_); }

 private:
  /// Builds a view in its place. Copying one that was just written stalls on its many stores.
  template <class View, class Make>
  static void construct(View& view, const Make& make) {
    new (&view) View(make());
  }

  const Operator& op_;
  Arguments given_;
  Call call_;
  const ConstTensor* first_ = nullptr;
  std::int64_t weights_ = 0;  ///< elements of the last input with that role
  nb::object results_;
};

nb::object call_operator(const Operator& op, Arguments arguments) {
  const std::size_t trailing = op.takes_out ? 1 : 0;
  if (arguments.size() <= trailing || arguments.size() > op.parameters.size() + trailing) {
    fail(Error::Kind::kType, op.name, " takes ", trailing + 1, " to ",
         op.parameters.size() + trailing, " arguments, got ", arguments.size());
  }
  TableCall call(op, arguments.first(arguments.size() - trailing),
                 op.takes_out ? arguments.back() : Py_None);
  op.functions.call(call);
  return call.results();
}

/// An operator's function has a module of its own for `self`, whose state is the table's entry.
const Operator*& entry_of(PyObject* self) {
  return *static_cast<const Operator**>(PyModule_GetState(self));
}

PyObject* enter_operator(PyObject* self, PyObject* const* first, Py_ssize_t count) {
  const Operator& op = *entry_of(self);
  const Arguments arguments(first, static_cast<std::size_t>(count));
  return enter(op.name, arguments, [&](nb::object& to) { to = call_operator(op, arguments); });
}

/// It is a plain built-in function, because torch.compile can substitute no other kind.
void define_operator(nb::module_& module, const Operator& op) {
  struct Method {
    std::string name;
    PyMethodDef definition{};
  };
  static auto* const methods = new std::deque<Method>();  // Functions outlive static objects.
  static PyModuleDef holder{PyModuleDef_HEAD_INIT,
                            "onepass._core",
                            nullptr,
                            sizeof(void*),
                            nullptr,
                            nullptr,
                            nullptr,
                            nullptr,
                            nullptr};
  methods->push_back({std::string(op.name)});
  auto& [name, definition] = methods->back();
  definition = {name.c_str(),
                reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(enter_operator)),
                METH_FASTCALL, nullptr};
  const nb::object self = checked(PyModule_Create(&holder));
  entry_of(self.ptr()) = &op;
  module.attr(name.c_str()) =
      checked(PyCFunction_NewEx(&definition, self.ptr(), module.attr("__name__").ptr()));
}

/// The name that onepass._table gives a parameter's type, and its default.
struct Described {
  std::string_view kind;
  nb::object value = nb::none();
  bool nullable = false;
};

Described describe(const ConstTensor& /*value*/) { return {"tensor", nb::none(), true}; }
Described describe(bool value) { return {"bool", nb::cast(value)}; }
Described describe(int value) { return {"int", nb::cast(value)}; }
Described describe(std::int64_t value) { return {"int", nb::cast(value)}; }
Described describe(double value) { return {"float", nb::cast(value)}; }
Described describe(std::string_view value) { return {"str", nb::cast(value)}; }
Described describe(const Shape& /*value*/) { return {"shape"}; }
Described describe(const table::OutputMask& /*value*/) { return {"mask"}; }
Described describe(DType /*value*/) { return {"dtype", nb::none(), true}; }
Described describe(BlockedLayout value) { return describe(name_of(value)); }
Described describe(Direction value) { return describe(name_of(value)); }
Described describe(Gate value) { return describe(name_of(value)); }
Described describe(QuantType value) { return {"quant_type", nb::cast(name_of(value))}; }

Described describe(Activation value) {
  return {"activation", value == Activation::kNone ? nb::none() : nb::cast(name_of(value)), true};
}

template <class T>
Described describe(const std::optional<T>& /*value*/) {
  return {describe(T{}).kind, nb::none(), true};
}

/// The fields of onepass._table.Operator.
nb::tuple fields_of(const Operator& op) {
  constexpr std::array kRoles{"broadcast", "same_shape", "per_row", "per_channel",
                              "lengths",   "weights",    "keys"};
  constexpr std::array kIndependent{"nothing", "samples", "rows"};
  nb::list parameters;
  for (const Parameter& parameter : op.parameters) {
    const auto [kind, value, nullable] =
        std::visit([](const auto* member) { return describe(*member); }, parameter.default_value);
    parameters.append(nb::make_tuple(parameter.name, kind, parameter.required ? nb::none() : value,
                                     parameter.required, nullable && !parameter.required,
                                     kRoles.at(static_cast<std::size_t>(parameter.role))));
  }
  nb::list outputs;
  for (const table::Output& output : op.outputs) {
    const bool is_masked = std::ranges::any_of(op.parameters, [&](const Parameter& parameter) {
      return parameter.name == output.switched_by &&
             !std::holds_alternative<bool*>(parameter.default_value);
    });
    const auto index = is_masked ? std::optional(output.mask_index) : std::nullopt;
    outputs.append(nb::make_tuple(output.name, output.switched_by, index, output.follows));
  }
  return nb::make_tuple(op.name, parameters, outputs,
                        kIndependent.at(static_cast<std::size_t>(op.independent)), op.resized_axes,
                        op.takes_out, op.omits_outputs);
}

}  // namespace

void bind_table(nb::module_& module) {
  nb::list operators;
  for (const Operator& op : table::operators()) {
    define_operator(module, op);
    operators.append(fields_of(op));
  }
  module.attr("operators") = operators;
  nb::list layers;
  for (const auto& [name, outputs] : table::layers()) layers.append(nb::make_tuple(name, outputs));
  module.attr("layers") = layers;
}

}  // namespace onepass::python
