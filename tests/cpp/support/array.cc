#include "support/array.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace onepass::testing {
namespace {

struct FloatFormat {
  int mantissa;
  int bias;
  int width;
};

FloatFormat format_of(DType dtype) {
  if (dtype == DType::kFloat16) return {10, 15, 16};
  return dtype == DType::kBFloat16 ? FloatFormat{7, 127, 16} : FloatFormat{23, 127, 32};
}

double decode(DType dtype, std::uint64_t bits) {
  if (dtype == DType::kInt8) return static_cast<std::int8_t>(bits);
  if (dtype > DType::kBFloat16) return static_cast<double>(bits);
  const auto [mantissa, bias, width] = format_of(dtype);
  const auto fraction = static_cast<double>(bits % (1ULL << mantissa));
  const auto exponent = static_cast<int>(bits % (1ULL << (width - 1)) >> mantissa);
  double size = std::ldexp(fraction + (exponent > 0 ? 1 << mantissa : 0),
                           std::max(exponent, 1) - bias - mantissa);
  if (exponent == 2 * bias + 1) size = fraction == 0 ? INFINITY : NAN;
  return (bits >> (width - 1)) != 0 ? -size : size;
}

std::uint64_t encode(DType dtype, double value) {
  if (dtype > DType::kBFloat16) return static_cast<std::uint64_t>(static_cast<std::int64_t>(value));
  const auto [mantissa, bias, width] = format_of(dtype);
  const std::uint64_t sign = std::signbit(value) ? 1ULL << (width - 1) : 0;
  const std::uint64_t infinity = (2ULL * bias + 1) << mantissa;
  const double size = std::abs(rounded(dtype, value));
  if (!std::isfinite(size))
    return sign | infinity | (std::isnan(size) ? 1ULL << (mantissa - 1) : 0);
  const double unit = ulp(dtype, size);
  const auto binade = static_cast<std::uint64_t>(std::ilogb(unit) + mantissa + bias - 1);
  return sign | ((binade << mantissa) + static_cast<std::uint64_t>(size / unit));
}

}  // namespace

double ulp(DType dtype, double value) {
  const FloatFormat format = format_of(dtype);
  return std::ldexp(1.0, std::clamp(std::ilogb(value), 1 - format.bias, 1000) - format.mantissa);
}

double rounded(DType dtype, double value) {
  if (!std::isfinite(value)) return value;
  const double unit = ulp(dtype, value);
  const double result = std::nearbyint(value / unit) * unit;
  return std::ilogb(result) > format_of(dtype).bias ? std::copysign(INFINITY, value) : result;
}

Array::Array(const TensorType& type)
    : type_(type), bytes_(static_cast<std::size_t>(type.shape.elements() * size_of(type.dtype))) {}

Array::Array(DType dtype, const Shape& shape, const Values& values) : Array({dtype, shape}) {
  const auto size = static_cast<std::size_t>(size_of(dtype));
  for (std::size_t i = 0; i < bytes_.size() / size; ++i) {
    const std::uint64_t bits = encode(dtype, values[i % values.size()]);
    std::memcpy(&bytes_[i * size], &bits, size);
  }
}

Array Array::all_values(DType dtype) {
  Array array({dtype, {256, 256}});
  for (std::size_t bits = 0; bits < 65536; ++bits) std::memcpy(&array.bytes_[2 * bits], &bits, 2);
  return array;
}

Values Array::values() const {
  Values values;
  const auto size = static_cast<std::size_t>(size_of(dtype()));
  for (std::size_t offset = 0; offset < bytes_.size(); offset += size) {
    std::uint64_t bits = 0;
    std::memcpy(&bits, &bytes_[offset], size);
    values.push_back(decode(dtype(), bits));
  }
  return values;
}

Values Array::broadcast(const Shape& shape, double fill) const {
  Values result(static_cast<std::size_t>(shape.elements()), fill);
  if (!*this) return result;
  const Values own = values();
  for (std::size_t i = 0; i < result.size(); ++i) {
    auto rest = static_cast<std::int64_t>(i);
    std::int64_t index = 0;
    std::int64_t stride = 1;
    for (int axis = -1; axis >= -type_.shape.rank(); --axis) {
      index += rest % shape[axis] % type_.shape[axis] * stride;
      rest /= shape[axis];
      stride *= type_.shape[axis];
    }
    result[i] = own[static_cast<std::size_t>(index)];
  }
  return result;
}

Array Random::normal(DType dtype, const Shape& shape, double mean, double deviation) {
  std::normal_distribution<double> distribution(mean, deviation);
  Values values(static_cast<std::size_t>(shape.elements()));
  for (double& value : values) value = distribution(engine_);
  return {dtype, shape, values};
}

std::int64_t Random::below(std::int64_t count) {
  return static_cast<std::int64_t>(engine_() % static_cast<std::uint64_t>(count));
}

}  // namespace onepass::testing
