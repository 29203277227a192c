#pragma once

// How Python reaches the bound functions. Their arguments are all positional, and may be None.

#include <nanobind/nanobind.h>

#include <cstddef>
#include <span>
#include <utility>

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

/// Calls `function`, or on Redispatch its namesake in onepass.torch._dispatch.
PyObject* enter(const char* name, Arguments arguments, std::size_t arity,
                nb::object (*function)(Arguments)) noexcept;

template <class... Args>
constexpr std::size_t arity_of(nb::object (* /*function*/)(Args...)) {
  return sizeof...(Args);
}

/// Defines an operator that PyTorch has a registered form of. It is a plain built-in function,
/// because torch.compile can substitute no other kind.
template <auto kFunction>
void define_operator(nb::module_& module, const char* name) {
  static PyMethodDef method;
  const auto entry = [](PyObject* /*module*/, PyObject* const* first, Py_ssize_t count) {
    return enter(method.ml_name, {first, static_cast<std::size_t>(count)}, arity_of(kFunction),
                 [](Arguments arguments) {
                   return [&]<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
                     return kFunction(arguments[kIndex]...);
                   }(std::make_index_sequence<arity_of(kFunction)>());
                 });
  };
  method = {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(+entry)),
            METH_FASTCALL, nullptr};
  module.attr(name) =
      checked(PyCFunction_NewEx(&method, module.ptr(), module.attr("__name__").ptr()));
}

}  // namespace onepass::python
