#include "support/reference.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numbers>
#include <span>

namespace onepass::testing {
namespace {

double hifloat8_magnitude(int code) {
  const auto bits = [code](int high, int low) {
    return (code >> low) & ((1 << (high - low + 1)) - 1);
  };
  const auto value = [](int sign, int exponent, double fraction) {
    return std::ldexp(1 + fraction, sign != 0 ? -exponent : exponent);
  };
  if (code == 0x6F) return INFINITY;
  if (bits(6, 5) == 3) return value(bits(4, 4), 8 + bits(3, 1), bits(0, 0) / 2.0);
  if (bits(6, 5) == 2) return value(bits(4, 4), 4 + bits(3, 2), bits(1, 0) / 4.0);
  if (bits(6, 5) == 1) return value(bits(4, 4), 2 + bits(3, 3), bits(2, 0) / 8.0);
  if (bits(6, 4) == 1) return value(bits(3, 3), 1, bits(2, 0) / 8.0);
  if (bits(6, 3) == 1) return value(0, 0, bits(2, 0) / 8.0);
  return code == 0 ? 0 : std::ldexp(1, code - 23);
}

double float8_value(QuantType type, int code) {
  const int low = code & 0x7F;
  double size = 0;
  if (type == QuantType::kHiFloat8) {
    size = code == 0x80 ? NAN : hifloat8_magnitude(low);
  } else if (type == QuantType::kFloat8E4M3FN) {
    size = low == 0x7F ? NAN : low < 8 ? low / 512.0 : std::ldexp(8 + low % 8, low / 8 - 10);
  } else {
    size = low > 0x7C    ? NAN
           : low == 0x7C ? INFINITY
           : low < 4     ? low / 65536.0
                         : std::ldexp(4 + low % 4, low / 4 - 17);
  }
  return code >= 0x80 ? -size : size;
}

/// A format's finite values, rising.
Values grid_of(QuantType type) {
  Values grid;
  const int limit = type == QuantType::kInt8 ? 127 : type == QuantType::kInt4 ? 7 : 0;
  for (int code = -limit; code <= limit; ++code) grid.push_back(code);
  for (int code = 1; limit == 0 && code < 256; ++code) {
    if (std::isfinite(float8_value(type, code))) grid.push_back(float8_value(type, code));
  }
  std::ranges::sort(grid);
  return grid;
}

/// The nearest value of the grid; a tie goes down or up as asked.
double nearest(const Values& grid, double value, bool ties_up) {
  const auto above = std::lower_bound(grid.begin() + 1, grid.end() - 1, value);
  const double middle = (above[-1] + above[0]) / 2;
  return value > middle || (value == middle && ties_up) ? above[0] : above[-1];
}

}  // namespace

Values float32_sum(const Shape& shape, std::initializer_list<const Array*> terms) {
  Values sum(static_cast<std::size_t>(shape.elements()), -0.0);
  for (const Array* term : terms) {
    if (!*term) continue;
    const Values values = term->broadcast(shape, 0);
    for (std::size_t i = 0; i < sum.size(); ++i)
      sum[i] = rounded(DType::kFloat32, sum[i] + values[i]);
  }
  return sum;
}

NormReference norm_reference(const Values& x, std::int64_t width, bool centered, double epsilon,
                             const Values& gamma, const Values& beta) {
  NormReference result;
  const auto count = static_cast<std::size_t>(width);
  for (std::size_t first = 0; first < x.size(); first += count) {
    const std::span row(&x[first], count);
    double mean = 0;
    for (const double value : row) mean += centered ? value : 0;
    mean /= static_cast<double>(count);
    double variance = 0;
    for (const double value : row) variance += (value - mean) * (value - mean);
    variance /= static_cast<double>(count);
    result.mean.exact.push_back(mean);
    result.mean.slack.push_back(1e-6 * std::sqrt(variance));
    result.variance.exact.push_back(variance);
    result.variance.slack.push_back(1e-5 * variance - 0x1p-23 * variance);
    for (std::size_t i = first; i < first + count; ++i) {
      const double unit = (x[i] - mean) / std::sqrt(variance + epsilon);
      result.y.exact.push_back(unit * gamma[i] + beta[i]);
      result.y.slack.push_back(4e-6 *
                               (std::abs(gamma[i]) * (1 + std::abs(unit)) + std::abs(beta[i])));
    }
  }
  return result;
}

double activation_reference(Activation activation, double x) {
  switch (activation) {
    case Activation::kGeluTanh:
      return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
    case Activation::kGelu:
      return x / 2 * std::erfc(-x / std::numbers::sqrt2);
    case Activation::kSilu:
      return x / (1 + std::exp(-x));
    case Activation::kRelu:
      return x < 0 ? 0 : x;
    case Activation::kQuickGelu:
      return x / (1 + std::exp(-1.702 * x));
    case Activation::kSigmoid:
      return 1 / (1 + std::exp(-x));
    default:
      return x;
  }
}

Values decode_quantized(const Array& quantized, QuantType type) {
  Values values;
  for (const double stored : quantized.values()) {
    const auto code = static_cast<int>(stored);
    if (type == QuantType::kInt4) {
      for (const int nibble : {code % 16, code / 16})
        values.push_back(nibble < 8 ? nibble : nibble - 16);
    } else {
      values.push_back(type == QuantType::kInt8 ? stored : float8_value(type, code));
    }
  }
  return values;
}

Values rotated(const Values& rows, std::int64_t width, bool magnitudes) {
  Values result(rows.size());
  const auto columns = static_cast<std::size_t>(width);
  for (std::size_t first = 0, size = 0; first < rows.size(); first += size) {
    size = std::min<std::size_t>(128, std::bit_floor(columns - first % columns));
    for (std::size_t i = 0; i < size; ++i) {
      for (std::size_t j = 0; j < size; ++j) {
        const bool negative = !magnitudes && std::popcount(i & j) % 2 == 1;
        result[first + i] += negative ? -rows[first + j] : rows[first + j];
      }
      result[first + i] /= std::sqrt(static_cast<double>(size));
    }
  }
  return result;
}

void check_quantized(const Array& quantized, const Array& scales, QuantType type, const Values& y,
                     const Values& beta, const Values& smooth) {
  Values v;
  Values sizes;
  for (std::size_t i = 0; i < y.size(); ++i) {
    v.push_back((y[i] + beta[i]) * smooth[i]);
    sizes.push_back((std::abs(y[i]) + std::abs(beta[i])) * std::abs(smooth[i]));
  }
  check_quantized(quantized, scales, type, v, sizes);
}

void check_quantized(const Array& quantized, const Array& scales, QuantType type, const Values& v,
                     const Values& sizes) {
  const Values grid = grid_of(type);
  const double limit = grid.back();
  const Values actual = decode_quantized(quantized, type);
  const Values scale = scales.values();
  ASSERT_EQ(actual.size(), v.size());
  for (std::size_t row = 0; row < scale.size(); ++row) {
    const std::size_t width = v.size() / scale.size();
    double absmax = 0;
    double uncancelled = 0;
    bool finite = true;
    for (std::size_t i = row * width; i < (row + 1) * width; ++i) {
      finite &= std::abs(v[i]) <= std::numeric_limits<float>::max();
      absmax = std::max(absmax, std::abs(v[i]));
      uncancelled = std::max(uncancelled, sizes[i]);
    }
    if (!finite || absmax < 1e-30) {
      ASSERT_TRUE(finite ? scale[row] == 0 : std::isnan(scale[row]))
          << "row " << row << ": " << scale[row];
      const std::size_t size = quantized.bytes().size() / scale.size();
      ASSERT_EQ(
          std::ranges::count(std::span(quantized.bytes()).subspan(row * size, size), std::byte{0}),
          size)
          << "row " << row;
      continue;
    }
    ASSERT_NEAR(scale[row], absmax / limit, 4e-6 * uncancelled / limit) << "row " << row;
    const double slack = 1e-5 * limit * uncancelled / absmax;
    for (std::size_t i = row * width; i < (row + 1) * width; ++i) {
      const double exact = v[i] * limit / absmax;
      ASSERT_TRUE(nearest(grid, exact - slack, false) <= actual[i] &&
                  actual[i] <= nearest(grid, exact + slack, true))
          << "code " << i << " is " << actual[i] << " for " << exact;
    }
  }
}

}  // namespace onepass::testing
