#pragma once

// The value of every byte in the three 8-bit float formats.

#include <array>
#include <cstddef>
#include <limits>

namespace onepass::cpu {

using Float8Values = std::array<float, 256>;

namespace float8_values {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

constexpr float times_power_of_two(int value, int exponent) {
  auto result = static_cast<float>(value);
  for (; exponent > 0; --exponent) result *= 2;
  for (; exponent < 0; ++exponent) result /= 2;
  return result;
}

constexpr float ieee_like(int encoding, int mantissa_bits, int bias) {
  const int exponent = encoding >> mantissa_bits;
  const int mantissa = encoding - (exponent << mantissa_bits);
  if (exponent == 0) return times_power_of_two(mantissa, 1 - bias - mantissa_bits);
  return times_power_of_two((1 << mantissa_bits) + mantissa, exponent - bias - mantissa_bits);
}

constexpr float e4m3fn(int encoding) { return encoding == 0x7F ? kNaN : ieee_like(encoding, 3, 7); }

constexpr float e5m2(int encoding) {
  if (encoding >= 0x7C) return encoding == 0x7C ? kInfinity : kNaN;
  return ieee_like(encoding, 2, 15);
}

constexpr float hifloat8(int encoding) {
  if (encoding == 0x6F) return kInfinity;
  if (encoding < 0x08) return encoding == 0 ? 0 : times_power_of_two(1, encoding - 23);
  if (encoding < 0x10) return times_power_of_two(encoding, -3);
  // The prefix tells how many bits the exponent has after its sign and its implied leading one.
  const int exponent_bits = encoding >> 5;
  const int mantissa_bits = exponent_bits < 2 ? 3 : 4 - exponent_bits;
  const int size =
      (1 << exponent_bits) + ((encoding >> mantissa_bits) & ((1 << exponent_bits) - 1));
  const bool negative = ((encoding >> (mantissa_bits + exponent_bits)) & 1) != 0;
  return times_power_of_two((1 << mantissa_bits) + (encoding & ((1 << mantissa_bits) - 1)),
                            (negative ? -size : size) - mantissa_bits);
}

constexpr Float8Values with_signs(float (*magnitude)(int), float code_0x80) {
  Float8Values values{};
  for (std::size_t encoding = 0; encoding < 128; ++encoding) {
    values[encoding] = magnitude(static_cast<int>(encoding));
    values[encoding + 128] = -values[encoding];
  }
  values[128] = code_0x80;
  return values;
}

}  // namespace float8_values

inline constexpr Float8Values kE4M3FNValues =
    float8_values::with_signs(float8_values::e4m3fn, -0.0F);
inline constexpr Float8Values kE5M2Values = float8_values::with_signs(float8_values::e5m2, -0.0F);
inline constexpr Float8Values kHiFloat8Values =
    float8_values::with_signs(float8_values::hifloat8, float8_values::kNaN);

}  // namespace onepass::cpu
