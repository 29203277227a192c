// What onepass.torch's modules ask before every call, where Python would take too long, and what
// they ask of the system.

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <utility>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "base/scalar.h"
#include "base/strided.h"
#include "bindings/python/call.h"

namespace onepass::python {
namespace {

/// The first if a module can run the kernels on these tensors, or None for some, and give what its
/// stock code would: they are ordinary, of one float type, and nothing watches, records or
/// transforms. The second if one of them needs a gradient.
std::pair<bool, bool> examine(const nb::args& objects) {
  DType common = DType::kNone;
  bool learns = false;
  for (const nb::handle object : objects) {
    if (object.is_none()) continue;
    const DType dtype = torch::is_tensor(object) ? torch::plain_float_type(object) : DType::kNone;
    if (dtype == DType::kNone || (common != DType::kNone && dtype != common)) return {};
    common = dtype;
    learns = learns || torch::needs_gradient(object);
  }
  return {common != DType::kNone && !torch::is_recording() && !torch::in_a_transform(), learns};
}

bool are_plain(const nb::args& objects) { return examine(objects) == std::pair(true, false); }
bool are_learning(const nb::args& objects) { return examine(objects) == std::pair(true, true); }

class Hash {
 public:
  void add(std::uint64_t value) {
    state_ = (state_ ^ value) * 0x9E3779B97F4A7C15U;
    state_ ^= state_ >> 32U;
  }
  void add(std::int64_t value) { add(static_cast<std::uint64_t>(value)); }
  std::uint64_t value() const { return state_; }

 private:
  std::uint64_t state_ = 1;
};

/// Adds every byte from a tensor's first element to its last. Each step can be undone, so one
/// changed word always shows. The lanes are independent, which lets the compiler use vectors.
void add_contents(const Tensor& view, Hash& hash) {
  if (view.shape.elements() == 0) return;
  std::int64_t span = 1;
  for (int axis = 0; axis < view.shape.rank(); ++axis) {
    span += (view.shape[axis] - 1) * view.stride(axis);
  }
  const auto bytes = static_cast<std::size_t>(span * size_of(view.dtype));
  std::array<std::uint64_t, 24> lanes{};
  const auto mix = [&lanes](const std::byte* block) {
    for (std::size_t lane = 0; lane < lanes.size(); ++lane) {
      const std::uint64_t sum = lanes[lane] + load_unaligned<std::uint64_t>(block + 8 * lane);
      lanes[lane] = sum ^ (sum >> 29U);
    }
  };
  const std::byte* const first = bytes_of(view);
  const std::size_t whole = bytes - bytes % sizeof lanes;
  for (std::size_t offset = 0; offset < whole; offset += sizeof lanes) mix(first + offset);
  std::array<std::byte, sizeof lanes> rest{};
  std::copy(first + whole, first + bytes, rest.begin());
  mix(rest.data());
  for (const std::uint64_t lane : lanes) hash.add(lane);
}

/// Two hashes of some weights: of the memory that they show, and of their state. Nothing counts
/// the writes through `.data` or NumPy, so the state includes all the elements.
nb::object stamp(const nb::args& objects) {
  Hash place;
  Hash state;
  for (const nb::handle object : objects) {
    if (!torch::is_tensor(object)) continue;
    Array array;
    try {
      array = torch::memory_of(object);
    } catch (const Error& error) {
      fail(error.kind(), "a weight ", error.what());
    }
    const Tensor& view = array.view;
    place.add(std::uint64_t{reinterpret_cast<std::uintptr_t>(view.data)});
    place.add(static_cast<std::uint64_t>(view.dtype));
    for (int axis = 0; axis < view.shape.rank(); ++axis) {
      place.add(view.shape[axis]);
      place.add(view.stride(axis));
    }
    state.add(torch::version_of(object));
    add_contents(view, state);
  }
  return nb::make_tuple(place.value(), state.value());
}

/// A hash of which objects a list of dicts holds. It reads only their addresses: comparing them in
/// Python would fetch each from memory, after a layer's weights have swept the caches.
std::uint64_t fingerprint(const nb::list& tables) {
  Hash hash;
  for (const nb::handle table : tables) __builtin_prefetch(table.ptr());
  for (const nb::handle table : tables) {
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t position = 0; PyDict_Next(table.ptr(), &position, &key, &value) != 0;) {
      hash.add(std::uint64_t{reinterpret_cast<std::uintptr_t>(key)} * 3 +
               reinterpret_cast<std::uintptr_t>(value));
    }
    hash.add(std::int64_t{1});
  }
  return hash.value();
}

/// Whether each of `owners` still has the object in `values`: under its name if it is a mapping,
/// and else as that attribute.
bool are_unchanged(const nb::list& owners, const nb::list& names, const nb::list& values) {
  for (Py_ssize_t index = 0; index < Py_SIZE(values.ptr()); ++index) {
    PyObject* const owner = PyList_GetItem(owners.ptr(), index);
    PyObject* const name = PyList_GetItem(names.ptr(), index);
    if (owner == nullptr || name == nullptr) throw nb::python_error();
    const auto read = PyMapping_Check(owner) != 0 ? PyObject_GetItem : PyObject_GetAttr;
    const nb::object found = nb::steal(read(owner, name));
    if (found.ptr() == PyList_GetItem(values.ptr(), index)) continue;
    PyErr_Clear();  // It has been deleted.
    return false;
  }
  return true;
}

// NOLINTNEXTLINE(misc-no-recursion): once for each axis
bool have_same_bits(const ConstTensor& a, const ConstTensor& b, int axis) {
  const std::int64_t size = size_of(a.dtype);
  if (axis == a.shape.rank())
    return std::memcmp(a.data, b.data, static_cast<std::size_t>(size)) == 0;
  const auto is_dense = [&](const ConstTensor& tensor) {
    Axes rest;
    rest.append(tensor, tensor.shape, axis, tensor.shape.rank());
    return rest.is_dense(static_cast<int>(size));
  };
  if (is_dense(a) && is_dense(b)) {
    const std::int64_t bytes = size * a.shape.slice(axis, a.shape.rank()).elements();
    return std::memcmp(a.data, b.data, static_cast<std::size_t>(bytes)) == 0;
  }
  const std::int64_t count = a.stride(axis) == 0 && b.stride(axis) == 0 ? 1 : a.shape[axis];
  for (std::int64_t index = 0; index < count; ++index) {
    const auto part = [&](ConstTensor tensor) {
      tensor.data = bytes_of(tensor) + index * tensor.stride(axis) * size;
      return tensor;
    };
    if (!have_same_bits(part(a), part(b), axis + 1)) return false;
  }
  return true;
}

/// Whether two tensors have one shape, one type and the same elements, NaN included.
bool are_same_tensors(nb::handle first, nb::handle second) {
  const Array a = torch::memory_of(first);
  const Array b = torch::memory_of(second);
  if (a.view.dtype != b.view.dtype || a.view.shape != b.view.shape) return false;
  return a.view.shape.elements() == 0 || have_same_bits(a.view, b.view, 0);
}

/// Lets the system take back the pages of a dense tensor that is mapped from a file. They would
/// stay until the file's last tensor is gone. No value changes, so failure costs only memory.
/// Linux caches a file in pieces of up to 2 MiB, and may keep one that is only partly named. The
/// piece at the end of a part is left to the next part.
void page_out([[maybe_unused]] std::uintptr_t address, [[maybe_unused]] std::uintptr_t bytes,
              [[maybe_unused]] bool is_part) {
#ifdef MADV_PAGEOUT
  constexpr std::uintptr_t kPiece = 2 << 20;
  const std::uintptr_t first = address / kPiece * kPiece;
  const std::uintptr_t end = (address + bytes + (is_part ? 0 : kPiece - 1)) / kPiece * kPiece;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  madvise(reinterpret_cast<void*>(first), end - first, MADV_PAGEOUT);
#endif
}

/// glibc keeps freed blocks that lie between live ones, unless it is asked.
void trim_heap() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

}  // namespace

void bind_torch(nb::module_& module) {
  module.def("are_plain", are_plain);
  module.def("are_learning", are_learning);
  module.def("calls_so_far", calls_so_far);
  module.def("are_unchanged", are_unchanged);
  module.def("have_same_bits", are_same_tensors);
  module.def("fingerprint", fingerprint);
  module.def("page_out", page_out);
  module.def("trim_heap", trim_heap);
  module.def("stamp", stamp);
}

}  // namespace onepass::python
