// NumPy arrays, through NumPy's C API: its DLPack export is slower and has no bfloat16 or float8.

#include "bindings/python/frameworks.h"
#include "bindings/python/result_memory.h"

#define NPY_NO_DEPRECATED_API NPY_1_23_API_VERSION
#include <numpy/arrayobject.h>

#include <array>
#include <bit>
#include <memory>
#include <string>

#include "base/arithmetic.h"
#include "base/message.h"

namespace onepass::python::numpy {
namespace {

static_assert(sizeof(npy_intp) == sizeof(std::int64_t));

/// From this size on, results start on a cache line, which NumPy's own arrays do not.
constexpr std::int64_t kAlignedFrom = 32768;

/// By DType. They live as long as the process.
std::array<PyArray_Descr*, static_cast<std::size_t>(DType::kBool) + 1> descriptors{};

PyArrayObject* as_array(nb::handle object) {
  return reinterpret_cast<PyArrayObject*>(object.ptr());
}

DType dtype_of(PyArray_Descr* descriptor) {
  for (std::size_t index = 1; index < descriptors.size(); ++index) {
    if (descriptor == descriptors[index]) return static_cast<DType>(index);
  }
  for (std::size_t index = 1; index < descriptors.size(); ++index) {
    if (descriptor->kind == descriptors[index]->kind &&
        (descriptor->type_num == descriptors[index]->type_num || descriptor->kind == 'i') &&
        PyArray_EquivTypes(descriptor, descriptors[index]) != 0) {
      return static_cast<DType>(index);
    }
  }
  return DType::kNone;
}

bool is_masked(nb::handle array) {
  if (PyArray_CheckExact(array.ptr()) != 0) return false;
  return nb::isinstance(array, nb::module_::import_("numpy.ma").attr("MaskedArray"));
}

nb::object new_array(DType dtype, const Shape& shape, const npy_intp* strides, void* data) {
  PyArray_Descr* descriptor = descriptors[static_cast<std::size_t>(dtype)];
  Py_INCREF(descriptor);
  return checked(PyArray_NewFromDescr(&PyArray_Type, descriptor, shape.rank(),
                                      reinterpret_cast<const npy_intp*>(shape.begin()), strides,
                                      data, data == nullptr ? 0 : NPY_ARRAY_WRITEABLE, nullptr));
}

}  // namespace

void initialize() {
  if (_import_array() < 0) throw nb::python_error();
  nb::module_::import_("ml_dtypes");  // gives NumPy the names of bfloat16 and float8
  for (std::size_t index = 1; index < descriptors.size(); ++index) {
    const nb::str name(to_text(static_cast<DType>(index)).c_str());
    if (PyArray_DescrConverter(name.ptr(), &descriptors[index]) == 0) throw nb::python_error();
  }
}

bool is_array(nb::handle object) { return PyArray_Check(object.ptr()) != 0; }

nb::object array_of_scalar(nb::handle object) {
  return PyArray_IsScalar(object.ptr(), Generic)
             ? checked(PyArray_FromScalar(object.ptr(), nullptr))
             : nb::object();
}

DType dtype_of(nb::handle object) {
  PyArray_Descr* descriptor = nullptr;
  if (PyArray_DescrConverter(object.ptr(), &descriptor) == 0) {
    PyErr_Clear();
    return DType::kNone;
  }
  const nb::object owner = nb::steal(reinterpret_cast<PyObject*>(descriptor));
  return dtype_of(descriptor);
}

Array view(nb::handle array, Access access) {  // NOLINT(misc-no-recursion): once, for a copy
  if (is_masked(array)) {
    fail(Error::Kind::kType, "must not be a masked array, whose mask would be ignored");
  }
  PyArrayObject* source = as_array(array);
  Array result{nb::borrow(array), {}};
  Tensor& tensor = result.view;
  tensor.dtype = dtype_of(PyArray_DESCR(source));
  if (tensor.dtype == DType::kNone) {
    fail(Error::Kind::kType, "must have a supported element type, such as float32, got ",
         text_of(array.attr("dtype")));
  }
  if (access == Access::kWrite && !PyArray_ISWRITEABLE(source)) {
    fail(Error::Kind::kValue, "must be writable, got a read-only array");
  }
  check_rank(PyArray_NDIM(source));
  tensor.data = PyArray_DATA(source);
  // Sizes are powers of two, and a division would be a fifth of this function.
  const int shift = std::countr_zero(static_cast<unsigned>(size_of(tensor.dtype)));
  for (int axis = 0; axis < PyArray_NDIM(source); ++axis) {
    const npy_intp stride = PyArray_STRIDE(source, axis);
    if (stride >> shift << shift != stride &&
        PyArray_DIM(source, axis) > 1) {  // a field of a packed record
      if (access == Access::kRead)
        return view(checked(PyArray_NewCopy(source, NPY_CORDER)), access);
      fail(Error::Kind::kValue, "must have strides of whole elements, got ", stride, " bytes");
    }
    tensor.shape.push_back(PyArray_DIM(source, axis));
    tensor.strides[static_cast<std::size_t>(axis)] = stride >> shift;
  }
  return result;
}

Array empty(const TensorType& type, const Strides& strides) {
  const int size = size_of(type.dtype);
  std::array<npy_intp, kMaxRank> byte_strides{};
  for (std::size_t axis = 0; axis < kMaxRank; ++axis) byte_strides[axis] = strides[axis] * size;
  const std::int64_t bytes = type.shape.elements() * size;
  nb::object array;
  if (bytes < kAlignedFrom) {
    array = new_array(type.dtype, type.shape, byte_strides.data(), nullptr);
  } else {
    nb::object base;
    void* data = nullptr;
    if (bytes < kLeastKeptBytes) {
      base = new_array(DType::kUInt8, {bytes + kCacheLine}, nullptr, nullptr);
      data = PyArray_DATA(as_array(base));
    } else {
      data = allocate_result(bytes + kCacheLine);
      if (data == nullptr) fail(Error::Kind::kMemory, "cannot be allocated: ", type);
      base = nb::capsule(data, free_result);
    }
    auto room = static_cast<std::size_t>(bytes + kCacheLine);
    array = new_array(type.dtype, type.shape, byte_strides.data(),
                      std::align(kCacheLine, 1, data, room));
    if (PyArray_SetBaseObject(as_array(array), base.release().ptr()) < 0) throw nb::python_error();
  }
  return {array, {PyArray_DATA(as_array(array)), type.dtype, type.shape, strides}};
}

}  // namespace onepass::python::numpy
