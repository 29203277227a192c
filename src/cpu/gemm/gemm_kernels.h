#pragma once

// The matrix product of LSTM, GRU and QuantizedLinear. Every result is one chain of sums in the
// order of k, so its bits do not depend on the rows and columns that are computed beside it.

#include <cstddef>
#include <cstdint>

#include "base/arithmetic.h"
#include "onepass/dtype.h"

namespace onepass::cpu {

/// Hidden units whose gates lie together: all of one gate, then all of the next.
inline constexpr std::int64_t kUnitBlock = 64;

/// Columns in a panel, on every instruction set.
inline constexpr std::int64_t kPanel = 16;

/// With fewer rows, the vector units are as quick as AMX.
inline constexpr std::int64_t kLeastAmxRows = 5;

/// AMX reads an int8 panel in whole tiles, so this many bytes must follow the last one.
inline constexpr std::int64_t kPanelSlack = 1024;

/// Packed weights. A float panel is [depth][kPanel]. An int8 panel is [depth / 4][kPanel][4], and
/// holds each quantized value plus 128. An int4 panel is [depth / 8][kPanel][4], with one quad's
/// indices in the low halves of its bytes, and the next one's in the high halves.
struct Panels {
  const std::byte* data;
  std::int64_t stride;  ///< bytes from one panel to the next
  std::int64_t depth;
  std::int64_t run;     ///< floats are summed this many at a time, which limits rounding error
  const float* bias;    ///< for each column
  const float* scales;  ///< for each column; int8 only
  DType dtype;
  bool is_int4 = false;             ///< dtype is then that of its levels
  const std::byte* next = nullptr;  ///< what to prefetch, if not the panels that follow
};

/// The left side of a product: rows of float32, or quantized rows for int8 panels.
struct Rows {
  const std::byte* data;
  std::int64_t stride;  ///< in bytes
  std::int64_t count;
  std::byte* room = nullptr;  ///< expansion_bytes, from a cache line on
};

/// For many rows, a few int4 panels at a time are expanded to int8, in so much scratch.
constexpr std::int64_t expansion_bytes(const Panels& panels) {
  return panels.is_int4 ? 4 * 2 * panels.stride + kPanelSlack : 0;
}

/// Where a product goes: the columns from `first` to `last`, both multiples of kPanel.
struct Product {
  std::int64_t first;
  std::int64_t last;
  float* data;          ///< column `first` of the first row
  std::int64_t stride;  ///< in floats
  /// Optional, and only where adds_in_tiles(): what is added last. It may be `data` itself.
  const float* added = nullptr;
  std::int64_t added_stride = 0;
};

/// Whether the int8 product finishes each result only once. AMX's and i8mm's tiles may overlap.
bool adds_in_tiles();

/// product = rows * panels + bias
void multiply(const Rows& rows, const Panels& panels, const Product& product);

/// The same for int8 panels, on an Arm processor that has i8mm.
void multiply_i8mm(const Rows& rows, const Panels& panels, const Product& product);

/// The start of a quantized row. Its quantized values follow, padded to cache lines, and then its
/// spills.
struct alignas(kCacheLine) QuantizedRow {
  float scale;
  std::int32_t offset;  ///< what cancels the 128 in each weight
  std::int32_t spills;

  std::byte* quantized() { return reinterpret_cast<std::byte*>(this + 1); }
};

/// Four quantized values that were taken out of a row, and are multiplied on their own.
struct Spill {
  std::int32_t quad;  ///< their position, divided by 4
  std::int32_t quantized;
};

constexpr std::int64_t padded_depth(std::int64_t depth) { return round_up(depth, kCacheLine); }

/// Room for a header, the quantized values and the most spills that they can cause.
constexpr std::int64_t quantized_row_bytes(std::int64_t depth) {
  return odd_lines(kCacheLine + 3 * padded_depth(depth));
}

/// Completes a quantized row whose scale and `depth` quantized values are in place.
void prepare_quantized(QuantizedRow& row, std::int64_t depth);

/// Makes a quantized row of floats, by dynamic_quant's rules.
void quantize_row(const float* values, std::int64_t depth, QuantizedRow& row);

/// The same, where their absolute maximum is known.
void encode_row(const float* values, std::int64_t depth, float absmax, QuantizedRow& row);

}  // namespace onepass::cpu
