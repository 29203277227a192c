#pragma once

// How Python reaches the bound functions. Their arguments are all positional, and may be None.

#include <nanobind/nanobind.h>

#include <span>
#include <string_view>

#include "base/function_ref.h"
#include "bindings/python/frameworks.h"

namespace onepass::python {

/// Sets the Python exception that stands for an Error.
void raise(const Error& error);

/// Releases the GIL while it lives. Unlike nanobind's, it is safe in a daemon thread at exit.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  ~WithoutGil();
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

 private:
  PyThreadState* state_;
};

template <class... Args>
void define(nb::module_& module, const char* name, nb::object (*function)(Args...)) {
  module.def(name, function, (static_cast<void>(sizeof(Args)), nb::arg().none())...);
}

using Arguments = std::span<PyObject* const>;

/// Returns what `function` sets its argument to, or sets a Python exception. On Redispatch it hands
/// the operator's name and the arguments to the dispatcher instead.
PyObject* enter(std::string_view op, Arguments arguments,
                FunctionRef<nb::object&> function) noexcept;

/// Adds set_dispatcher, by which the package says where calls go that need PyTorch's dispatcher.
void bind_dispatcher(nb::module_& module);

}  // namespace onepass::python
