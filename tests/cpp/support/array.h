#pragma once

// Dense arrays for tests, with conversions that share nothing with the library's.

#include <cstddef>
#include <cstdint>
#include <random>
#include <vector>

#include "onepass/onepass.h"

namespace onepass::testing {

inline constexpr std::array kFloatTypes{DType::kFloat32, DType::kFloat16, DType::kBFloat16};

using Values = std::vector<double>;

/// One unit in the last place of a float type at this value.
double ulp(DType dtype, double value);
/// The nearest value of a float type, ties to even.
double rounded(DType dtype, double value);

/// A row-major tensor that owns its elements. The default value stands for an absent one.
class Array {
 public:
  Array() = default;
  explicit Array(const TensorType& type);
  Array(DType dtype, const Shape& shape, const Values& values);

  /// Every bit pattern of a 16-bit type, as [256, 256].
  static Array all_values(DType dtype);

  explicit operator bool() const { return static_cast<bool>(type_); }
  const TensorType& type() const { return type_; }
  DType dtype() const { return type_.dtype; }
  const Shape& shape() const { return type_.shape; }
  std::vector<std::byte>& bytes() { return bytes_; }
  const std::vector<std::byte>& bytes() const { return bytes_; }

  Tensor view() { return {bytes_.data(), type_}; }
  ConstTensor view() const { return {bytes_.data(), type_}; }

  /// The elements; 8-bit floats give their bits.
  Values values() const;
  /// The elements repeated to a shape that they broadcast to. An absent array gives `fill`.
  Values broadcast(const Shape& shape, double fill) const;

  /// The same bits.
  friend bool operator==(const Array&, const Array&) = default;

 private:
  TensorType type_;
  std::vector<std::byte> bytes_;
};

/// Seeded inputs.
class Random {
 public:
  explicit Random(std::int64_t seed) : engine_(static_cast<std::uint64_t>(seed)) {}

  Array normal(DType dtype, const Shape& shape, double mean = 0, double deviation = 1);
  /// From 0 to count - 1.
  std::int64_t below(std::int64_t count);
  bool chance() { return below(2) == 0; }
  template <class Choices>
  auto pick(const Choices& choices) {
    return choices[static_cast<std::size_t>(below(std::ssize(choices)))];
  }

 private:
  std::mt19937_64 engine_;
};

}  // namespace onepass::testing
