#pragma once

// Rounds attention's operands to 16 bits. Two integers take the place of one float, as
// multiply_pairs reads them. Each key, value and query has a scale of its own.

#include <array>
#include <cstdint>

#include "cpu/attention/softmax_kernels.h"

namespace onepass::cpu {

/// Heads have a multiple of the first size, up to the second.
inline constexpr std::int64_t kInt16HeadStep = 8;
inline constexpr std::int64_t kLargestInt16Head = 256;

/// The sums of so many keys' weights times their values fit an int32.
inline constexpr std::int64_t kMostInt16Keys = 72;
inline constexpr float kLargestWeight = 8191;
inline constexpr float kLargestValue = 3600;
static_assert(kMostInt16Keys * double{kLargestWeight} * kLargestValue < INT32_MAX);

inline constexpr std::int64_t kRoundedRows = 4;

/// Some keys or values.
struct HeadRows {
  std::array<const float*, kRoundedRows> data{};
  std::int64_t depth;
};

/// Gives [depth / 2][lane], where a pair is d and d + depth / 2. The magnitudes of a query add up
/// to under 2^16, so no score overflows.
void round_queries(const Columns& queries, float* pairs, float* scales);

/// Gives [key][depth / 2], paired as the queries are.
void round_keys(const HeadRows& keys, float* pairs, float* scales);

/// Gives [key / 2][depth].
void round_values(const HeadRows& values, float* pairs, float* scales);

}  // namespace onepass::cpu
