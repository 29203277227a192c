#pragma once

// Single elements, for parameters too few or too scattered for a vector load.

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "onepass/dtype.h"

namespace onepass {

template <class T>
T load_unaligned(const std::byte* from) {
  T value{};
  std::memcpy(&value, from, sizeof(value));
  return value;
}

inline float load_float(const std::byte* from, DType dtype) {
  if (dtype == DType::kFloat32) return load_unaligned<float>(from);
  const std::uint32_t bits = load_unaligned<std::uint16_t>(from);
  if (dtype == DType::kBFloat16) return std::bit_cast<float>(bits << 16U);
  const std::uint32_t magnitude = bits & 0x7FFFU;
  const std::uint32_t rebias = magnitude >= 0x7C00U ? 255 - 31 : 127 - 15;
  const float size = magnitude < 0x0400U
                         ? static_cast<float>(magnitude) * 0x1p-24F
                         : std::bit_cast<float>((magnitude << 13U) + (rebias << 23U));
  return std::bit_cast<float>(std::bit_cast<std::uint32_t>(size) | (bits ^ magnitude) << 16U);
}

inline std::int64_t load_integer(const std::byte* from, DType dtype) {
  switch (dtype) {
    case DType::kInt8:
      return load_unaligned<std::int8_t>(from);
    case DType::kUInt8:
      return load_unaligned<std::uint8_t>(from);
    case DType::kInt16:
      return load_unaligned<std::int16_t>(from);
    case DType::kUInt16:
      return load_unaligned<std::uint16_t>(from);
    case DType::kInt32:
      return load_unaligned<std::int32_t>(from);
    case DType::kUInt32:
      return load_unaligned<std::uint32_t>(from);
    default:
      return load_unaligned<std::int64_t>(from);
  }
}

}  // namespace onepass
