#pragma once

// What the bindings of the operators that hold packed weights share.

#include <optional>
#include <utility>

#include "bindings/python/call.h"

namespace onepass::python {

/// Bytes of weights that a row takes as long to multiply by as a norm takes for one element.
inline constexpr std::int64_t kBytesPerElement = 16;

/// Packs without the GIL.
template <class Layer, class... Args>
nb::object packed(const Args&... args) {
  std::optional<Layer> layer;
  {
    const WithoutGil released;
    layer.emplace(args...);
  }
  return nb::cast(std::move(*layer));
}

template <class Layer>
void bind_class(nb::module_& module, const char* name) {
  nb::class_<Layer>(module, name).def_prop_ro("packed_bytes", [](const Layer& layer) {
    return layer.packed_bytes();
  });
}

}  // namespace onepass::python
