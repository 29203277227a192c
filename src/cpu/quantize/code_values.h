#pragma once

// The value of every code of the three 8-bit float formats.

#include <array>
#include <cstddef>
#include <limits>

namespace onepass::cpu {

using CodeValues = std::array<float, 256>;

namespace code_values {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

constexpr float times_power_of_two(int value, int exponent) {
  auto result = static_cast<float>(value);
  for (; exponent > 0; --exponent) result *= 2;
  for (; exponent < 0; ++exponent) result /= 2;
  return result;
}

constexpr float ieee_like(int code, int mantissa_bits, int bias) {
  const int exponent = code >> mantissa_bits;
  const int mantissa = code - (exponent << mantissa_bits);
  if (exponent == 0) return times_power_of_two(mantissa, 1 - bias - mantissa_bits);
  return times_power_of_two((1 << mantissa_bits) + mantissa, exponent - bias - mantissa_bits);
}

constexpr float e4m3fn(int code) { return code == 0x7F ? kNaN : ieee_like(code, 3, 7); }

constexpr float e5m2(int code) {
  if (code >= 0x7C) return code == 0x7C ? kInfinity : kNaN;
  return ieee_like(code, 2, 15);
}

constexpr float hifloat8(int code) {
  if (code == 0x6F) return kInfinity;
  if (code < 0x08) return code == 0 ? 0 : times_power_of_two(1, code - 23);
  if (code < 0x10) return times_power_of_two(code, -3);
  // The prefix tells how many bits the exponent has after its sign and its implied leading one.
  const int exponent_bits = code >> 5;
  const int mantissa_bits = exponent_bits < 2 ? 3 : 4 - exponent_bits;
  const int size = (1 << exponent_bits) + ((code >> mantissa_bits) & ((1 << exponent_bits) - 1));
  const bool negative = ((code >> (mantissa_bits + exponent_bits)) & 1) != 0;
  return times_power_of_two((1 << mantissa_bits) + (code & ((1 << mantissa_bits) - 1)),
                            (negative ? -size : size) - mantissa_bits);
}

constexpr CodeValues with_signs(float (*magnitude)(int), float code_0x80) {
  CodeValues values{};
  for (std::size_t code = 0; code < 128; ++code) {
    values[code] = magnitude(static_cast<int>(code));
    values[code + 128] = -values[code];
  }
  values[128] = code_0x80;
  return values;
}

}  // namespace code_values

inline constexpr CodeValues kE4M3FNValues = code_values::with_signs(code_values::e4m3fn, -0.0F);
inline constexpr CodeValues kE5M2Values = code_values::with_signs(code_values::e5m2, -0.0F);
inline constexpr CodeValues kHiFloat8Values =
    code_values::with_signs(code_values::hifloat8, code_values::kNaN);

}  // namespace onepass::cpu
