// Programs, for onepass.torch. The steps are the named tuples of onepass/_steps.py.

#include <nanobind/stl/tuple.h>

#include <string>
#include <utility>
#include <vector>

#include "bindings/python/cache.h"
#include "bindings/python/layers.h"
#include "cpu/program/program.h"

namespace onepass::python {
namespace {

using nb::handle;
using program::Columns;
using program::kProgram;
using program::Name;

/// The fields of one named tuple.
class Fields {
 public:
  Fields(const Call& call, handle tuple) : call_(call), tuple_(tuple) {}

  nb::object operator[](const char* name) const {
    nb::object field = nb::getattr(tuple_, name, handle());
    if (!field.is_valid()) {
      call_.check().bad_type("a field ", name, " is required, got ", nb::inst_name(tuple_).c_str());
    }
    return field;
  }

  bool has(const char* name) const { return !(*this)[name].is_none(); }
  bool flag(const char* name) const { return truth((*this)[name]); }
  int integer(const char* name) const { return call_.integer(name, (*this)[name]); }
  std::int64_t size(const char* name) const { return call_.size(name, (*this)[name]); }
  double number(const char* name) const { return call_.number(name, (*this)[name]); }
  std::optional<int> operand(const char* name) const {
    return has(name) ? std::optional(integer(name)) : std::nullopt;
  }

  Columns columns(const char* name) const {
    const nb::object field = (*this)[name];
    const Fields own(call_, field);
    return {own.integer("value"), own.size("start"), own.size("width")};
  }
  std::optional<Columns> optional_columns(const char* name) const {
    return has(name) ? std::optional(columns(name)) : std::nullopt;
  }
  std::variant<Columns, int> columns_or_operand(const char* name) const {
    if (nb::isinstance<nb::tuple>((*this)[name])) return columns(name);
    return integer(name);
  }

  Activation activation() const {
    return call_.optional_choice("activation", (*this)["activation"], activation_named)
        .value_or(Activation::kNone);
  }
  std::optional<Gate> half(const char* name) const {
    return call_.optional_choice(name, (*this)[name], gate_named);
  }

  QuantizedLinear layer(std::string_view name, handle object) const {
    const nb::object packed = nb::getattr(object, "_packed", nb::none());
    if (!nb::isinstance<QuantizedLinear>(packed)) {
      call_.check().bad_type(name, " must be a QuantizedLinear, got ",
                             nb::inst_name(object).c_str());
    }
    return nb::cast<const QuantizedLinear&>(packed);
  }
  QuantizedLinear layer(const char* name) const { return layer(name, (*this)[name]); }

 private:
  const Call& call_;
  handle tuple_;
};

program::Step step_of(const Call& call, handle tuple) {
  const Fields step(call, tuple);
  const std::string kind = text_of(tuple.type().attr("__name__"));
  if (kind == "Norm") {
    return program::Norm{step.columns("x"),          step.size("size"),     step.flag("is_rms"),
                         step.number("epsilon"),     step.operand("gamma"), step.operand("beta"),
                         step.number("gamma_offset")};
  }
  if (kind == "Linear") {
    std::vector<QuantizedLinear> layers;
    for (const handle layer : nb::tuple(step["layers"])) {
      layers.push_back(step.layer("each layer", layer));
    }
    return program::Linear{step.columns("x"), layers, step.activation(), step.half("half"),
                           step.optional_columns("residual")};
  }
  if (kind == "Mlp") {
    program::Mlp mlp{step.columns("x"), step.layer("up"), step.layer("down"),
                     step.activation(), std::nullopt,     step.optional_columns("residual")};
    if (step.has("gate") && !nb::isinstance<nb::str>(step["gate"])) {
      mlp.gate = step.layer("gate");
    } else {
      mlp.gate = step.half("gate");
    }
    return mlp;
  }
  if (kind == "Activate") {
    return program::Activate{step.columns("x"), step.activation(), step.optional_columns("up")};
  }
  if (kind == "Add") return program::Add{step.columns("x"), step.columns("other")};
  if (kind == "Scale") {
    return program::Scale{step.columns("x"), step.number("factor"), step.operand("vector")};
  }
  if (kind == "Gather") {
    return program::Gather{step.columns("x"), step.size("size"), step.size("stride")};
  }
  if (kind == "Rotary") {
    return program::Rotary{step.columns("x"),        step.size("size"),   step.size("rotated"),
                           step.flag("interleaved"), step.integer("cos"), step.integer("sin")};
  }
  if (kind == "Attention") {
    return program::Attention{
        step.columns("q"),         step.columns_or_operand("k"), step.columns_or_operand("v"),
        step.integer("num_heads"), step.integer("num_kv_heads"), step.number("scale"),
        step.flag("causal"),       step.number("softcap"),       step.operand("mask"),
        step.operand("bias"),      step.flag("quantize")};
  }
  if (kind == "CacheWrite") {
    return program::CacheWrite{step.columns("k"), step.columns("v"), step.integer("cache"),
                               step.integer("num_heads"), step.operand("mask")};
  }
  if (kind == "CacheRead") {
    return program::CacheRead{step.columns("q"),         step.integer("cache"),
                              step.integer("num_heads"), step.integer("num_kv_heads"),
                              step.number("scale"),      step.flag("causal"),
                              step.number("softcap"),    step.operand("mask"),
                              step.operand("bias")};
  }
  call.check().bad_type("must be one of the steps, got ", kind);
}

struct PackedProgram {
  program::Program program;
  std::vector<std::int64_t> heads;  ///< of each result, or 0

  std::int64_t packed_bytes() const { return program.packed_bytes(); }
};

/// What convert(call, entry) gives for each entry of a list. The call's messages name the entry.
template <class Convert>
auto convert_each(std::string_view name, handle list, const Convert& convert) {
  std::vector<decltype(convert(Call(name), list))> converted;
  for (const handle entry : nb::tuple(list)) {
    const std::string op = join(kProgram.op(), ": ", Name(name, converted.size()));
    converted.push_back(convert(Call(op), entry));
  }
  return converted;
}

nb::object pack_program(handle widths, handle steps, handle results) {
  const auto sizes = convert_each(
      "widths", widths, [](const Call& call, handle width) { return call.size("a width", width); });
  std::vector<std::int64_t> heads;
  const auto returned = convert_each("results", results, [&](const Call& call, handle tuple) {
    const Fields result(call, tuple);
    const Columns x = result.columns("x");
    const std::int64_t count = heads.emplace_back(result.size("heads"));
    if (count < 0 || (count > 0 && x.width % count != 0)) {
      call.check().bad_value("heads must divide the ", x.width, " columns of x, got ", count);
    }
    return program::Result{x, result.flag("in_float32")};
  });
  return nb::cast(PackedProgram{{sizes, convert_each("steps", steps, step_of), returned}, heads});
}

/// A result with heads is [B, H, S, D], over the memory of rows.
Tensor output_of(Call& call, std::string_view name, const TensorType& type, std::int64_t heads) {
  if (heads == 0) return call.output(name, type);
  const Shape& shape = type.shape;
  if (shape.rank() != 3)
    kProgram.bad_value(name, " has heads, so rows must be batched, got ", shape);
  const Strides rows = dense_strides(shape);
  const std::int64_t size = shape[2] / heads;
  const Tensor cached = call.output(name, {type.dtype, {shape[0], heads, shape[1], size}},
                                    {rows[0], size, rows[1], 1});
  return {cached.data, type};
}

/// One program's share of a call from Python.
class ProgramCall {
 public:
  ProgramCall(Call& call, CachesInUse& in_use, handle self, std::vector<ConstTensor> rows,
              handle operands, handle caches)
      : packed_(packed_of(self)),
        rows_(std::move(rows)),
        operands_(inputs(call, "operands", operands)) {
    for (const handle cache : nb::tuple(caches)) caches_.push_back(&in_use.take(cache));
    for (const TensorType& type : packed_.program.infer(rows_)) {
      out.push_back(output_of(call, Name("results", out.size()), type, packed_.heads[out.size()]));
    }
    const Shape& shape = rows_[0].shape;
    // Attention over a cache may be any amount of work.
    call.weigh(shape.slice(0, shape.rank() - 1),
               caches_.empty() ? packed_.packed_bytes() / kBytesPerElement : INT32_MAX);
  }

  static std::vector<ConstTensor> inputs(Call& call, std::string_view name, handle list) {
    const nb::tuple entries(list);
    std::vector<ConstTensor> tensors;
    tensors.reserve(entries.size());
    for (const handle entry : entries) {
      tensors.push_back(call.input(Name(name, tensors.size()), entry));
    }
    return tensors;
  }

  void run(const Context& context, const ConstTensor& lengths = {},
           const ConstTensor& positions = {}, std::int64_t padded_length = 0) const {
    packed_.program({rows_, operands_, lengths, positions, caches_, padded_length}, out, context);
  }

  std::vector<Tensor> out;

 private:
  static const PackedProgram& packed_of(handle self) {
    if (!nb::isinstance<PackedProgram>(self)) {
      kProgram.bad_type("needs what pack_program returned, got ", nb::inst_name(self).c_str());
    }
    return nb::cast<const PackedProgram&>(self);
  }

  const PackedProgram& packed_;
  std::vector<ConstTensor> rows_;
  std::vector<ConstTensor> operands_;
  std::vector<KeyValueCache*> caches_;
};

nb::object as_tuple(const nb::object& result) {
  return nb::isinstance<nb::tuple>(result) ? result : nb::make_tuple(result);
}

nb::object run_program(handle self, handle rows, handle operands, handle lengths, handle positions,
                       handle caches, std::int64_t padded_length) {
  Call call(kProgram.op());
  CachesInUse in_use;
  const ProgramCall own(call, in_use, self, ProgramCall::inputs(call, "rows", rows), operands,
                        caches);
  const ConstTensor counts = call.integers("lengths", lengths);
  const ConstTensor places = call.integers("positions", positions);
  return as_tuple(
      call.run([&](const Context& context) { own.run(context, counts, places, padded_length); }));
}

/// Each of `calls` has a program, its operands and its caches. The first takes x, and each other
/// the result of the one before. All their results are returned.
nb::object run_programs(handle x, handle calls) {
  Call call(kProgram.op());
  CachesInUse in_use;
  const nb::tuple entries(calls);
  std::vector<ProgramCall> all;
  all.reserve(entries.size());
  ConstTensor rows = call.input("x", x);
  for (const handle entry : entries) {
    const auto [self, operands, caches] = nb::cast<std::tuple<handle, handle, handle>>(entry);
    const ProgramCall& own =
        all.emplace_back(call, in_use, self, std::vector{rows}, operands, caches);
    if (own.out.size() != 1) kProgram.bad_value("each must have one result, got ", own.out.size());
    rows = own.out[0];
  }
  return as_tuple(call.run([&](const Context& context) {
    for (const ProgramCall& own : all) own.run(context);
  }));
}

}  // namespace

void bind_program(nb::module_& module) {
  bind_class<PackedProgram>(module, "PackedProgram");
  define(module, "pack_program", pack_program);
  define(module, "run_programs", run_programs);
  module.def("run_program", run_program, nb::arg().none(), nb::arg(), nb::arg(), nb::arg().none(),
             nb::arg().none(), nb::arg() = nb::tuple(), nb::arg() = 0);
}

}  // namespace onepass::python
