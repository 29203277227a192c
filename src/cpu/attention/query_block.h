#pragma once

// Attention for one block of queries, over all their keys. The queries are transposed once, and lie
// across the vectors' lanes; the keys and values pass by in blocks, and are never transposed.

#include <cstddef>
#include <cstdint>

#include "cpu/gemm/float_product.h"
#include "cpu/simd/line.h"
#include "runtime/buffer.h"
#include "schema/attention.h"

namespace onepass {

/// Some queries of one sequence, in heads that share their keys.
struct QueryBlock {
  std::int64_t sequence;
  std::int64_t start;    ///< of the sequence among packed tokens
  std::int64_t queries;  ///< in the sequence, without its padding
  std::int64_t keys;
  std::int64_t first;  ///< query
  std::int64_t count;  ///< with padding
  std::int64_t head;
  std::int64_t heads;
};

/// What the blocks of one call share. Its arguments must have been checked.
class QueryBlocks {
 public:
  /// No block has more than `most_lanes` queries over all its heads.
  QueryBlocks(const AttentionInputs& in, const Tensor& y, const AttentionShape& shape,
              const AttentionOptions& options, std::int64_t most_lanes);

  std::int64_t scratch_bytes() const;
  void run(QueryBlock block, std::byte* scratch) const;

 private:
  /// One of q, k, v and y. Strides are in bytes.
  struct Heads {
    Heads(const ConstTensor& given, std::int64_t depth);
    Line at(const QueryBlock& block, std::int64_t token, std::int64_t head) const;

    const ConstTensor tensor;
    std::int64_t sequence_stride;
    std::int64_t token_stride;
    std::int64_t head_stride;
  };

  /// One task's scratch. A lane is one query in one head.
  struct Space {
    float* rows;     ///< [lane][depth]: on the way in and out
    float* queries;  ///< [strip][depth][lane in the strip]
    float* sums;     ///< [strip][value depth][lane in the strip]
    float* maxima;
    float* totals;
    float* keys;    ///< [key][depth]
    float* values;  ///< [key][value depth]
    float* scores;  ///< [key][lane in the strip]
    float* keep;
    float* last;
    float* bias_rows;  ///< [lane in the strip][key]
    float* bias;       ///< like the scores
  };

  /// Some lanes, and some keys.
  struct Strip {
    std::int64_t lane;
    std::int64_t lanes;
    std::int64_t key;
    std::int64_t keys;
  };

  Space allocate_space(Arena& arena) const;
  /// How many keys the lanes before `end` can see.
  std::int64_t keys_seen(const QueryBlock& block, std::int64_t end) const;
  void read_queries(const QueryBlock& block, const Space& space) const;
  void read_bias(const QueryBlock& block, const Space& space, const Strip& strip) const;
  void attend(const QueryBlock& block, const Space& space, const Strip& strip) const;
  void write_results(const QueryBlock& block, const Space& space) const;

  const AttentionInputs& in_;
  const AttentionShape& shape_;
  Heads q_, k_, v_, y_;
  float scale_;
  bool causal_;
  std::int64_t capacity_;  ///< in lanes
  std::int64_t depth_;     ///< rounded up, as transposing needs
  std::int64_t value_depth_;
  cpu::ProductWidths widths_ = cpu::product_widths();
};

}  // namespace onepass
