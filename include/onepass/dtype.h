#pragma once

#include <cstdint>
#include <string_view>

#include "onepass/export.h"

namespace onepass {

/// Element types. kNone marks a tensor that is absent, or an option left at its default.
enum class DType : std::uint8_t {
  kNone,
  kFloat32,
  kFloat16,
  kBFloat16,
  kFloat8E4M3FN,
  kFloat8E5M2,
  kInt8,
  kUInt8,
  kInt16,
  kUInt16,
  kInt32,
  kUInt32,
  kInt64,
  kBool,
};

/// Bytes in one element.
constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::kNone:
      return 0;
    case DType::kInt64:
      return 8;
    case DType::kFloat32:
    case DType::kInt32:
    case DType::kUInt32:
      return 4;
    case DType::kFloat16:
    case DType::kBFloat16:
    case DType::kInt16:
    case DType::kUInt16:
      return 2;
    default:
      return 1;
  }
}

/// The name that NumPy and PyTorch give the type, such as "bfloat16".
ONEPASS_API std::string_view name_of(DType dtype);

/// The type with this name, or kNone.
ONEPASS_API DType dtype_named(std::string_view name);

}  // namespace onepass
