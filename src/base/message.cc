#include "base/message.h"

#include <array>
#include <cstdio>

namespace onepass {

std::string to_text(double value) {
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%g", value);
  return text.data();
}

std::string to_text(const TensorType& type) {
  return type ? join(type.dtype, " ", type.shape) : "nothing";
}

}  // namespace onepass
