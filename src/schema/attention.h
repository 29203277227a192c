#pragma once

// What attention's driver takes from its checks.

#include <cstdint>

#include "base/checker.h"
#include "onepass/attention.h"

namespace onepass {

inline constexpr Checker kAttention("attention");
inline constexpr Checker kRealTokens("real_tokens");

/// Any size may be kUnknown.
struct AttentionShape {
  bool packed;
  std::int64_t sequences;
  std::int64_t queries;  ///< in all when packed, and else in each sequence
  std::int64_t keys;
  std::int64_t heads;
  std::int64_t kv_heads;
  std::int64_t depth;  ///< the head size of q and k
  std::int64_t value_depth;
  TensorType y;
};

AttentionShape check_attention(const AttentionInputs& in, const AttentionOptions& options);

/// A bias's or a mask's shape as [B, H, queries, keys], with 1 for the axes that it leaves out.
Shape four_axes(const Shape& shape);

struct SequenceTotals {
  std::int64_t longest;  ///< queries
  double pairs;          ///< of a query and a key
};

/// Checks the values of lengths and positions. Without their data it assumes the costliest.
SequenceTotals check_sequences(const AttentionInputs& in, const AttentionShape& shape);

}  // namespace onepass
