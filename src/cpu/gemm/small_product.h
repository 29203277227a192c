#pragma once

// A product of two matrices that are in the cache and are used once, so that packing them
// would not pay. Every result is one chain of sums in the order of k.

#include <cstdint>

namespace onepass::cpu {

/// Strides are in floats.
struct SmallProduct {
  std::int64_t rows;
  std::int64_t columns;  ///< It is rounded up to whole vectors, which `right` and `out` must hold.
  std::int64_t depth;
  const float* left;
  std::int64_t left_row_stride;
  std::int64_t left_depth_stride;
  const float* right;
  std::int64_t right_stride;
  float* out;
  std::int64_t out_stride;
  const float* keep = nullptr;           ///< a factor for each column; without it `out` is not read
  const float* column_scales = nullptr;  ///< only for pairs, as is the next
  const float* row_scales = nullptr;     ///< optional, and not with `keep`
};

/// out = out * keep + left * right
void multiply_floats(const SmallProduct& product);

/// The same, where each element of `left` and `right` is a pair of 16-bit integers along k. Their
/// sums must fit an int32, and are multiplied by the scales.
void multiply_pairs(const SmallProduct& product);

/// Whether that takes less time than floats do on the active instruction set. If not, it must not
/// be called.
bool pairs_are_quicker();

struct ProductWidths {
  std::int64_t vector;
  std::int64_t strip;  ///< The product is quickest for so many columns. It divides 64.
};

ProductWidths product_widths();

}  // namespace onepass::cpu
