#include "bindings/python/entry.h"

#include <unistd.h>

#include <exception>
#include <new>

#include "base/message.h"

namespace onepass::python {
namespace {

/// An interpreter that is exiting ends a thread that asks for the GIL, by unwinding its stack. That
/// would abort the process, so the thread waits for the end instead, as it does from Python 3.14.
[[noreturn]] void wait_for_exit() {
  for (;;) pause();
}

nb::object call_or_redispatch(const char* name, Arguments arguments,
                              nb::object (*function)(Arguments)) {
  // A registered operator comes back here with plain tensors. If not, trying again cannot help.
  thread_local bool redispatching = false;
  try {
    return function(arguments);
  } catch (const Redispatch&) {
    if (redispatching) throw;
  }
  const nb::object registered = nb::module_::import_("onepass.torch._dispatch").attr(name);
  redispatching = true;
  PyObject* result =
      PyObject_Vectorcall(registered.ptr(), arguments.data(), arguments.size(), nullptr);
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

PyObject* enter(const char* name, Arguments arguments, std::size_t arity,
                nb::object (*function)(Arguments)) noexcept {
  try {
    if (arguments.size() != arity) {
      fail(Error::Kind::kType, name, " takes ", arity, " arguments, got ", arguments.size());
    }
    return call_or_redispatch(name, arguments, function).release().ptr();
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
