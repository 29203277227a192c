#include "bindings/python/entry.h"

#include <unistd.h>

#include <exception>
#include <new>

namespace onepass::python {
namespace {

/// An interpreter that is exiting ends a thread that asks for the GIL, by unwinding its stack. That
/// would abort the process, so the thread waits for the end instead, as it does from Python 3.14.
[[noreturn]] void wait_for_exit() {
  for (;;) pause();
}

/// Gives the function that takes over an operator's call, from its name. It is never released.
nb::handle dispatcher;

nb::object call_or_redispatch(std::string_view op, Arguments arguments,
                              FunctionRef<nb::object&> function) {
  // A registered operator comes back here with plain tensors. If not, trying again cannot help.
  thread_local bool redispatching = false;
  try {
    nb::object result;
    function(result);
    return result;
  } catch (const Redispatch&) {
    if (redispatching || !dispatcher.is_valid()) throw;
  }
  const nb::object registered = dispatcher(nb::str(op.data(), op.size()));
  nb::tuple_builder builder(arguments.size());
  for (PyObject* argument : arguments) builder.put(nb::handle(argument));
  const nb::tuple packed = builder.commit();
  redispatching = true;
  PyObject* result = PyObject_CallObject(registered.ptr(), packed.ptr());
  redispatching = false;
  return checked(result);
}

}  // namespace

WithoutGil::~WithoutGil() {
  try {
    PyEval_RestoreThread(state_);
  } catch (...) {
    wait_for_exit();
  }
}

void raise(const Error& error) {
  const Error::Kind kind = error.kind();
  PyErr_SetString(kind == Error::Kind::kValue  ? PyExc_ValueError
                  : kind == Error::Kind::kType ? PyExc_TypeError
                                               : PyExc_MemoryError,
                  error.what());
}

void bind_dispatcher(nb::module_& module) {
  module.def("set_dispatcher", [](nb::callable function) { dispatcher = function.release(); });
}

PyObject* enter(std::string_view op, Arguments arguments,
                FunctionRef<nb::object&> function) noexcept {
  try {
    return call_or_redispatch(op, arguments, function).release().ptr();
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const Error& error) {
    raise(error);
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  } catch (...) {
    if (Py_IsInitialized() == 0) wait_for_exit();
    PyErr_SetString(PyExc_SystemError, "onepass: an exception of an unknown type");
  }
  return nullptr;
}

}  // namespace onepass::python
