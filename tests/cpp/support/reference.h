#pragma once

// The operators' formulas in float64, and the bounds of docs/numerics.md.

#include <cstdint>

#include "support/array.h"

namespace onepass::testing {

/// Exact values, and the error allowed beyond one unit in the last place.
struct Expected {
  Values exact;
  Values slack;
};

/// The present terms, broadcast and added from left to right in float32.
Values float32_sum(const Shape& shape, std::initializer_list<const Array*> terms);

struct NormReference {
  Expected y;
  Expected mean;
  Expected variance;
};

/// Normalizes each `width` values of x. gamma and beta have an entry for each of x's.
NormReference norm_reference(const Values& x, std::int64_t width, bool centered, double epsilon,
                             const Values& gamma, const Values& beta);

double activation_reference(Activation activation, double x);

/// Decodes stored quantized values.
Values decode_quantized(const Array& quantized, QuantType type);

/// Each row times the normalized Walsh-Hadamard matrix of each of its blocks. With `magnitudes`,
/// times the absolute values of that matrix.
Values rotated(const Values& rows, std::int64_t width, bool magnitudes = false);

/// Holds the quantized values and scales of v to their bounds, which grow with the largest of a
/// row's `sizes`.
void check_quantized(const Array& quantized, const Array& scales, QuantType type, const Values& v,
                     const Values& sizes);

/// Holds the quantized values and scales of v = (y + beta) * smooth to their bounds.
void check_quantized(const Array& quantized, const Array& scales, QuantType type, const Values& y,
                     const Values& beta, const Values& smooth);

}  // namespace onepass::testing
