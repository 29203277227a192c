#pragma once

// Views of each framework's arrays, and new arrays for results. Faults are thrown as an Error whose
// message continues the argument's name ("must be ...").

#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>

#include <cstdint>
#include <string>

#include "onepass/error.h"
#include "onepass/tensor.h"

namespace onepass::python {

namespace nb = nanobind;

enum class Access : std::uint8_t { kRead, kWrite };

/// A refusal that PyTorch's dispatcher can get round: the call needs a gradient, is being recorded,
/// or has a tensor that only stands for others.
class Redispatch : public Error {
 public:
  using Error::Error;
};

/// An array of some framework, and the memory that it shows.
struct Array {
  nb::object owner;
  Tensor view;
};

/// Takes over a new reference, or throws the Python error that a null one stands for.
inline nb::object checked(PyObject* object) {
  if (object == nullptr) throw nb::python_error();
  return nb::steal(object);
}

/// Python's str(object).
inline std::string text_of(nb::handle object) { return nb::str(object).c_str(); }

/// Throws unless a view can have this many axes.
void check_rank(int rank);

namespace numpy {

void initialize();
bool is_array(nb::handle object);
/// A NumPy scalar as an array without axes; nothing for any other object.
nb::object array_of_scalar(nb::handle object);
Array view(nb::handle array, Access access);
Array empty(const TensorType& type, const Strides& strides);
/// The type that NumPy makes of the object, or kNone.
DType dtype_of(nb::handle object);

}  // namespace numpy

namespace torch {

/// Never imports PyTorch.
bool is_tensor(nb::handle object);
/// The functions below need is_tensor to have said yes once.
Array view(nb::handle tensor, Access access);
Array empty(const TensorType& type, const Strides& strides);
/// Tells autograd that the tensor was overwritten.
void mark_written(nb::handle tensor);
int num_threads();
/// Whether a tracer or a dispatch mode wants to see every operator.
bool is_recording();
/// Whether one of torch.func is active. It wraps even the views and results of plain tensors.
bool in_a_transform();
/// The type of an ordinary float tensor on the CPU; else kNone.
DType plain_float_type(nb::handle tensor);
bool needs_gradient(nb::handle tensor);
/// Like view, whatever the tensor's meaning beyond its memory.
Array memory_of(nb::handle tensor);
/// How often it has been written, or 0 if it does not count that.
std::int64_t version_of(nb::handle tensor);

}  // namespace torch

namespace dlpack {

Tensor view(const DLTensor& tensor);
/// Any object with a __dlpack__ method.
Array view(nb::handle producer, Access access);
/// New memory that its deleter frees.
DLManagedTensorVersioned* allocate(const TensorType& type, const Strides& strides);

}  // namespace dlpack

}  // namespace onepass::python
