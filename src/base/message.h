#pragma once

// Builds error messages from mixed parts.

#include <concepts>
#include <string>
#include <string_view>

#include "onepass/error.h"
#include "onepass/tensor.h"

namespace onepass {

inline std::string to_text(std::string_view text) { return std::string(text); }
inline std::string to_text(std::integral auto value) { return std::to_string(value); }
inline std::string to_text(DType dtype) { return std::string(name_of(dtype)); }
inline std::string to_text(const Shape& shape) { return to_string(shape); }
std::string to_text(double value);
std::string to_text(const TensorType& type);

template <class... Parts>
std::string join(const Parts&... parts) {
  return (to_text(parts) + ...);
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(Error::Kind kind, const Parts&... parts) {
  throw Error(kind, join(parts...));
}

}  // namespace onepass
