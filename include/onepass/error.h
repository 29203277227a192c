#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include "onepass/export.h"

namespace onepass {

/// The library's one exception type. When an operator throws it, no output has been written.
class ONEPASS_API Error : public std::runtime_error {
 public:
  enum class Kind : std::uint8_t {
    kValue,   ///< a bad shape, stride or option
    kType,    ///< a bad element type, or a missing tensor
    kMemory,  ///< scratch or packed weights could not be allocated
  };

  Error(Kind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  Kind kind() const noexcept { return kind_; }

 private:
  Kind kind_;
};

}  // namespace onepass
