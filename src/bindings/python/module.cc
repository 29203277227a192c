// onepass._core: the private native half of the Python package.

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <exception>
#include <optional>
#include <vector>

#include "bindings/python/call.h"
#include "bindings/python/result_memory.h"
#include "runtime/cpu_info.h"
#include "runtime/instruction_set.h"

namespace onepass::python {
namespace {

void translate(const std::exception_ptr& exception, void* /*payload*/) {
  try {
    std::rethrow_exception(exception);
  } catch (const Error& error) {
    raise(error);
  }
}

/// A size that is not known is None.
using Sizes = std::optional<std::vector<std::optional<std::int64_t>>>;

Placeholder placeholder(const Sizes& sizes, nb::handle dtype, bool wants_plan) {
  const Call call(wants_plan ? "plan" : "infer");
  if (dtype.is_none()) call.check().bad_type("dtype is required");
  Shape shape = sizes ? Shape() : Shape::unranked();
  for (const auto& size : sizes.value_or(Sizes::value_type())) {
    if (size.value_or(0) < 0)
      call.check().bad_value("a size must not be negative, got ", size.value_or(0));
    shape.push_back(size.value_or(kUnknown));
  }
  return {{call.dtype("dtype", dtype), shape}, wants_plan};
}

Sizes sizes_of(const Placeholder& placeholder) {
  if (!placeholder.type.shape.has_rank()) return std::nullopt;
  Sizes::value_type sizes;
  for (const std::int64_t size : placeholder.type.shape) {
    sizes.push_back(size == kUnknown ? std::nullopt : std::optional(size));
  }
  return sizes;
}

nb::object call_set_num_threads(nb::handle threads) {
  if (threads.is_none()) {
    reset_num_threads();
  } else {
    set_num_threads(Call("set_num_threads").integer("n", threads));
  }
  return nb::none();
}

void bind_machine(nb::module_& module) {
  define(module, "set_num_threads", call_set_num_threads);
  module.def("release_memory", release_kept_results);
  module.def("get_num_threads", get_num_threads);
  module.def("active_instruction_set", [] { return active_instruction_set().name; });
  module.def("cap_instruction_set", cap_instruction_set);
  module.def("supported_instruction_sets", [] {
    std::vector<std::string_view> names;
    for (const InstructionSet* set : supported_instruction_sets()) names.push_back(set->name);
    return names;
  });
  module.def("cache_sizes",
             [] { return nb::make_tuple(cache_sizes().l1, cache_sizes().l2, cache_sizes().l3); });
}

void bind(nb::module_& module) {
  // PyTorch never frees an autograd graph that is alive at exit, nor the layers that it holds.
  nb::set_leak_warnings(false);
  numpy::initialize();
  nb::register_exception_translator(translate);
  module.attr("version") = ONEPASS_VERSION;
  module.attr("compiler") = __VERSION__;
  nb::class_<Placeholder>(module, "Placeholder")
      .def_prop_ro("shape", sizes_of)
      .def_prop_ro("dtype", [](const Placeholder& self) { return name_of(self.type.dtype); });
  module.def("placeholder", placeholder, nb::arg().none(), nb::arg().none(), nb::arg());
  bind_machine(module);
  bind_dispatcher(module);
  bind_table(module);
  bind_smoothing(module);
  bind_linear(module);
  bind_matrix(module);
  bind_recurrent(module);
  bind_cache(module);
  bind_program(module);
  bind_gradients(module);
  bind_torch(module);
  bind_roofline(module);
}

}  // namespace
}  // namespace onepass::python

NB_MODULE(_core, module) { onepass::python::bind(module); }
