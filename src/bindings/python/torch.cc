// PyTorch tensors, through DLPack's C exchange API: a tenth of the cost of __dlpack__.

#include <algorithm>
#include <array>
#include <span>
#include <string>
#include <tuple>

#include "base/message.h"
#include "bindings/python/frameworks.h"

namespace onepass::python::torch {
namespace {

/// The parts of PyTorch that calls use. They live as long as the process.
struct Api {
  explicit Api(const nb::object& module)
      : tensor_type(keep(module.attr("Tensor"))),
        parameter_type(keep(module.attr("nn").attr("Parameter"))),
        is_grad_enabled(keep(module.attr("is_grad_enabled"))),
        is_tracing(keep(module.attr("_C").attr("_is_tracing"))),
        dispatch_modes(keep(module.attr("_C").attr("_len_torch_dispatch_stack"))),
        in_a_transform(keep(module.attr("_C").attr("_are_functorch_transforms_active"))),
        get_num_threads(keep(module.attr("get_num_threads"))),
        increment_version(keep(module.attr("autograd").attr("graph").attr("increment_version"))),
        forward_ad(keep(module.attr("autograd").attr("forward_ad"))) {
    const nb::object capsule = nb::getattr(tensor_type, "__dlpack_c_exchange_api__", nb::none());
    if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) {
      fail(Error::Kind::kType, "needs PyTorch 2.10 or later to be a tensor, got ",
           text_of(module.attr("__version__")));
    }
    exchange = static_cast<const DLPackExchangeAPI*>(
        PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  }

  static nb::handle keep(nb::object object) { return object.release(); }

  nb::handle tensor_type;
  nb::handle parameter_type;
  nb::handle is_grad_enabled;
  nb::handle is_tracing;
  nb::handle dispatch_modes;
  nb::handle in_a_transform;
  nb::handle get_num_threads;
  nb::handle increment_version;
  nb::handle forward_ad;
  nb::handle requires_grad = PyUnicode_InternFromString("requires_grad");
  nb::handle is_neg = PyUnicode_InternFromString("is_neg");
  nb::handle is_cpu = PyUnicode_InternFromString("is_cpu");
  nb::handle is_inference = PyUnicode_InternFromString("is_inference");
  nb::handle untyped_storage = PyUnicode_InternFromString("untyped_storage");
  nb::handle storage_offset = PyUnicode_InternFromString("storage_offset");
  nb::handle nbytes = PyUnicode_InternFromString("nbytes");
  nb::handle version = PyUnicode_InternFromString("_version");
  nb::handle current_level = PyUnicode_InternFromString("_current_level");
  const DLPackExchangeAPI* exchange = nullptr;
};

const Api* api = nullptr;

bool is_true(PyObject* new_reference) { return PyObject_IsTrue(checked(new_reference).ptr()) == 1; }

bool has_tangent(nb::handle tensor) {
  return nb::cast<int>(nb::getattr(api->forward_ad, api->current_level)) >= 0 &&
         !nb::object(api->forward_ad.attr("unpack_dual")(tensor).attr("tangent")).is_none();
}

bool is_subclass(nb::handle tensor) {
  return !tensor.type().is(api->tensor_type) && !tensor.type().is(api->parameter_type);
}

/// Refuses the tensors whose meaning is more than their memory.
void check_plain(nb::handle tensor) {
  if (has_tangent(tensor)) {
    fail(Error::Kind::kValue, "has a forward-mode gradient, which this call cannot give");
  }
  if (needs_gradient(tensor)) {
    throw Redispatch(Error::Kind::kValue,
                     "requires a gradient, which this call cannot give; "
                     "call it under torch.no_grad(), or detach the tensor");
  }
  if (is_subclass(tensor) && nb::cast<bool>(tensor.attr("_python_dispatch"))) {
    throw Redispatch(Error::Kind::kType, join("must be a tensor with its own memory, got ",
                                              nb::inst_name(tensor).c_str()));
  }
}

std::int64_t ask(nb::handle object, nb::handle method) {
  return nb::cast<std::int64_t>(object.attr(method)());
}

/// Functional tensors and tensors of zeros claim a storage, which has a size and no address.
bool lacks_memory(nb::handle tensor, const DLTensor& description) {
  const auto address = reinterpret_cast<std::uintptr_t>(description.data) + description.byte_offset;
  const auto offset = static_cast<std::uint64_t>(ask(tensor, api->storage_offset));
  if (address > offset * (description.dtype.bits / 8U)) return false;
  const std::span sizes(description.shape, static_cast<std::size_t>(description.ndim));
  return std::ranges::count(sizes, 0) == 0 &&
         ask(tensor.attr(api->untyped_storage)(), api->nbytes) > 0;
}

bool describe(nb::handle tensor, DLTensor& description) {
  if (api->exchange->dltensor_from_py_object_no_sync(tensor.ptr(), &description) == 0) {
    return description.device.device_type != kDLCPU || !lacks_memory(tensor, description);
  }
  PyErr_Clear();
  return false;
}

/// Offloading frees or shrinks a storage, and leaves its tensors their shapes.
void check_storage(nb::handle tensor, const Tensor& view) {
  if (view.shape.elements() == 0) return;
  std::int64_t last = 0;
  for (int axis = 0; axis < view.shape.rank(); ++axis) {
    last += (view.shape[axis] - 1) * view.stride(axis);
  }
  // Asking costs a third of a short call. A storage that is resized moves, so a small tensor that
  // passed is not asked again while it shows the same memory. The GIL guards the table.
  constexpr std::int64_t kLargestRemembered = 1 << 15;
  using Passed = std::tuple<PyObject*, void*, std::int64_t>;
  static std::array<Passed, 251> table;
  const Passed seen{tensor.ptr(), view.data, last * size_of(view.dtype)};
  Passed& entry = table[reinterpret_cast<std::uintptr_t>(tensor.ptr()) % table.size()];
  if (entry == seen) return;
  const std::int64_t needed = (ask(tensor, api->storage_offset) + last + 1) * size_of(view.dtype);
  const nb::object storage = tensor.attr(api->untyped_storage)();
  const std::int64_t held = view.data == nullptr ? 0 : ask(storage, api->nbytes);
  if (held < needed) {
    fail(Error::Kind::kValue, "must have its memory, got a tensor of shape ", view.shape,
         " whose storage holds ", held, " of ", needed, " bytes");
  }
  if (last < kLargestRemembered) entry = seen;
}

}  // namespace

bool is_tensor(nb::handle object) {
  if (api == nullptr) {
    const nb::handle module = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
    if (!module.is_valid() || !nb::hasattr(module, "Tensor") ||
        !nb::isinstance(object, module.attr("Tensor"))) {
      return false;
    }
    api = new Api(nb::borrow(module));
  }
  return PyObject_TypeCheck(object.ptr(),
                            reinterpret_cast<PyTypeObject*>(api->tensor_type.ptr())) != 0;
}

Array view(nb::handle tensor, Access access) {
  check_plain(tensor);
  if (!nb::cast<bool>(tensor.attr(api->is_neg)())) return memory_of(tensor);
  if (access == Access::kWrite) fail(Error::Kind::kValue, "must not be a lazily negated view");
  return memory_of(tensor.attr("resolve_neg")());
}

Array memory_of(nb::handle tensor) {
  DLTensor description{};
  if (!describe(tensor, description)) {
    const auto is_set = [&](const char* flag) { return nb::cast<bool>(tensor.attr(flag)); };
    const std::string layout = text_of(tensor.attr("layout"));
    if (layout == "torch.strided" && is_set("is_cpu") && !is_set("is_nested") &&
        !is_set("is_quantized")) {
      throw Redispatch(Error::Kind::kType,
                       "must be a tensor with its own memory, got one that stands for others, "
                       "as under torch.func");
    }
    fail(Error::Kind::kValue, "must be a strided tensor with memory on the CPU, got ",
         text_of(tensor.attr("dtype")), " with layout ", layout, " on device ",
         text_of(tensor.attr("device")));
  }
  const Tensor view = dlpack::view(description);
  check_storage(tensor, view);
  return {nb::borrow(tensor), view};
}

bool needs_gradient(nb::handle tensor) {
  return is_true(PyObject_GetAttr(tensor.ptr(), api->requires_grad.ptr())) &&
         is_true(PyObject_CallNoArgs(api->is_grad_enabled.ptr()));
}

DType plain_float_type(nb::handle tensor) {
  DLTensor description{};
  if (is_subclass(tensor) || !is_true(PyObject_GetAttr(tensor.ptr(), api->is_cpu.ptr())) ||
      has_tangent(tensor) || !describe(tensor, description) || description.ndim > kMaxRank) {
    return DType::kNone;
  }
  const DLDataType type = description.dtype;
  if (type.code == kDLBfloat) return DType::kBFloat16;
  if (type.code != kDLFloat || type.bits > 32) return DType::kNone;
  return type.bits == 32 ? DType::kFloat32 : DType::kFloat16;
}

std::int64_t version_of(nb::handle tensor) {
  if (nb::cast<bool>(tensor.attr(api->is_inference)())) return 0;
  return nb::cast<std::int64_t>(nb::getattr(tensor, api->version));
}

Array empty(const TensorType& type, const Strides& strides) {
  DLManagedTensorVersioned* managed = dlpack::allocate(type, strides);
  const Tensor view(managed->dl_tensor.data, type.dtype, type.shape, strides);
  void* tensor = nullptr;
  if (api->exchange->managed_tensor_to_py_object_no_sync(managed, &tensor) != 0)
    throw nb::python_error();
  return {nb::steal(static_cast<PyObject*>(tensor)), view};
}

bool is_recording() {
  return is_true(PyObject_CallNoArgs(api->is_tracing.ptr())) ||
         is_true(PyObject_CallNoArgs(api->dispatch_modes.ptr()));
}

bool in_a_transform() { return is_true(PyObject_CallNoArgs(api->in_a_transform.ptr())); }

void mark_written(nb::handle tensor) { api->increment_version(tensor); }

int num_threads() { return nb::cast<int>(api->get_num_threads()); }

}  // namespace onepass::python::torch
