#pragma once

// Attention over int8 keys and values. Queries and weights are int16, and their sums are exact, so
// no bit depends on the rows that are computed together.

#include <array>
#include <cstddef>
#include <cstdint>

#include "base/arithmetic.h"

namespace onepass::cpu {

/// Tokens in a block, which is what a cache allocates and shares.
inline constexpr std::int64_t kBlockTokens = 32;
/// Keys in a chunk, whose weights share a maximum and a scale. Their sum fits an int32.
inline constexpr std::int64_t kChunkKeys = 256;
inline constexpr std::int64_t kChunkBlocks = kChunkKeys / kBlockTokens;
/// The most rows that the kernels take at once.
inline constexpr std::int64_t kCacheRows = 4;

/// One head of one block: the keys' scales, the keys as [pairs][token][2], the values' scales, and
/// the values as [token / 2][width][2]. Either product thus finds two terms in each lane.
struct HeadLayout {
  explicit HeadLayout(std::int64_t size)
      : depth(size), pairs(ceil_div(size, 2)), width(round_up(size, 16)) {}

  static constexpr std::int64_t kScaleBytes = 4 * kBlockTokens;

  std::int64_t values() const { return kScaleBytes + 2 * pairs * kBlockTokens; }
  std::int64_t bytes() const { return values() + kScaleBytes + width * kBlockTokens; }

  std::int64_t depth;
  std::int64_t pairs;
  std::int64_t width;
};

/// Some blocks of one head, by their places in a chunk.
struct Chunk {
  HeadLayout layout;
  std::array<const std::byte*, kChunkBlocks> blocks{};
  std::array<const std::byte*, kChunkBlocks> next{};  ///< to prefetch; each may be null
  std::int64_t first = 0;
  std::int64_t end = 0;
};

struct Int16Rows {
  const std::int16_t* data;
  std::int64_t stride;
  std::int64_t count;
};

/// What one chunk adds to one row's softmax.
struct ChunkSum {
  float maximum;
  float total;  ///< of exp(score - maximum)
  float scale;  ///< of the weights
};

/// round(values * multiplier), for whole vectors.
void round_to_int16(const float* values, std::int64_t count, float multiplier, std::int16_t* to);

/// scores[row][key] = scales[row] * queries[row] . key, in rows of kChunkKeys.
void score_keys(const Int16Rows& queries, const float* scales, const Chunk& chunk, float* scores);

/// Rounds exp(score - maximum) * value_scale to weights, and overwrites the scores. `count` is a
/// multiple of kLongestChunk. Scores of -Inf at either end change no bit, in such multiples.
ChunkSum weigh_keys(float* scores, const float* value_scales, std::int64_t count,
                    std::int16_t* weights);

/// sums[row] = the values times weights[row], in rows that are `stride` floats apart.
void sum_values(const Int16Rows& weights, const Chunk& chunk, float* sums, std::int64_t stride);

/// to = to * keep + from * factor, for whole vectors.
void blend(float* to, float keep, const float* from, float factor, std::int64_t count);

}  // namespace onepass::cpu
