// What onepass.torch's modules ask before every call, where Python would take too long.

#include <cstring>

#include "core/strided.h"
#include "python/call.h"

namespace onepass::python {
namespace {

/// Whether a module can run the kernels on these tensors, or None for some, and give what its
/// stock code would: they are ordinary, of one float type, and nothing watches or records.
bool are_plain(const nb::args& objects) {
  DType common = DType::kNone;
  for (const nb::handle object : objects) {
    if (object.is_none()) continue;
    const DType dtype = torch::is_tensor(object) ? torch::plain_float_type(object) : DType::kNone;
    if (dtype == DType::kNone || (common != DType::kNone && dtype != common)) return false;
    common = dtype;
  }
  return common != DType::kNone && !torch::is_recording();
}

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

/// Two hashes of some weights: of the memory that they show, and of their state. Writes through
/// `.data` leave the version counter alone, so the state includes a few of the elements.
nb::object stamp(const nb::args& objects) {
  constexpr std::int64_t kSamples = 8;
  Hash place;
  Hash state;
  for (const nb::handle object : objects) {
    if (!torch::is_tensor(object)) continue;
    const Array array = torch::memory_of(object);
    const Tensor& view = array.view;
    place.add(std::uint64_t{reinterpret_cast<std::uintptr_t>(view.data)});
    place.add(static_cast<std::uint64_t>(view.dtype));
    for (int axis = 0; axis < view.shape.rank(); ++axis) {
      place.add(view.shape[axis]);
      place.add(view.stride(axis));
    }
    state.add(torch::version_of(object));
    const int size = size_of(view.dtype);
    for (std::int64_t sample = 0; view.shape.elements() > 0 && sample < kSamples; ++sample) {
      std::int64_t offset = 0;
      for (int axis = 0; axis < view.shape.rank(); ++axis) {
        offset += view.shape[axis] * (2 * sample + 1) / (2 * kSamples) * view.stride(axis);
      }
      std::uint64_t element = 0;
      std::memcpy(&element, bytes_of(view) + offset * size, static_cast<std::size_t>(size));
      state.add(element);
    }
  }
  return nb::make_tuple(place.value(), state.value());
}

}  // namespace

void bind_torch(nb::module_& module) {
  module.def("are_plain", are_plain);
  module.def("stamp", stamp);
}

}  // namespace onepass::python
