// What onepass.torch's modules ask before every call, where Python would take too long, and what
// they ask of the system.

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <utility>

#ifdef __GLIBC__
#include <malloc.h>
#endif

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

/// A hash of the elements on a diagonal that wraps round until it has met every row and column.
template <class Element>
std::uint64_t hash_diagonal(const Tensor& view) {
  const int last = view.shape.rank() - 1;
  if (last < 0 || view.shape.elements() == 0) return 0;
  const std::int64_t rows = view.shape[0];
  const std::int64_t columns = last == 0 ? 1 : view.shape[last];
  const std::int64_t distance =
      (view.stride(0) + (last == 0 ? 0 : view.stride(last))) * size_of(view.dtype);
  const std::int64_t run = last == 0 ? rows : std::min(rows, columns);
  const std::int64_t longest = std::max(rows, columns);
  const std::int64_t along = view.stride(rows >= columns ? 0 : last) * size_of(view.dtype);
  // A weighted sum has no chain of products, so its loads overlap.
  std::uint64_t sum = 0;
  for (std::int64_t start = 0; start < longest; start += run) {
    const std::byte* first = bytes_of(view) + start * along;
    for (std::int64_t i = 0; i < std::min(run, longest - start); ++i) {
      Element element{};
      std::memcpy(&element, first + i * distance, sizeof element);
      sum += element * static_cast<std::uint64_t>(2 * (start + i) + 1);
    }
  }
  return sum;
}

/// Two hashes of some weights: of the memory that they show, and of their state. Writes through
/// `.data` leave the version counter alone, so the state includes some of the elements.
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
    const int size = size_of(view.dtype);
    state.add(size == 1   ? hash_diagonal<std::uint8_t>(view)
              : size == 2 ? hash_diagonal<std::uint16_t>(view)
                          : hash_diagonal<std::uint32_t>(view));
  }
  return nb::make_tuple(place.value(), state.value());
}

/// A hash of which objects a list of dicts holds. It reads only their addresses: comparing them in
/// Python would fetch each from memory, after a layer's weights have swept the caches.
std::uint64_t fingerprint(const nb::list& tables) {
  Hash hash;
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

/// Lets the system take back the pages of a dense tensor that is mapped from a file. They would
/// stay until the file's last tensor is gone. No value changes, so failure costs only memory.
void page_out([[maybe_unused]] std::uintptr_t address, [[maybe_unused]] std::uintptr_t bytes) {
#ifdef MADV_PAGEOUT
  const std::uintptr_t skipped = address % static_cast<std::uintptr_t>(getpagesize());
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  madvise(reinterpret_cast<void*>(address - skipped), bytes + skipped, MADV_PAGEOUT);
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
  module.def("fingerprint", fingerprint);
  module.def("page_out", page_out);
  module.def("trim_heap", trim_heap);
  module.def("stamp", stamp);
}

}  // namespace onepass::python
