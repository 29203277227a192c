#pragma once

// Cuts a call of attention into blocks of queries.

#include <cstddef>
#include <cstdint>
#include <span>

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

/// Numbers the blocks of a call: by sequence, then by head, then by query.
class Blocking {
 public:
  /// Queries in a block, over all its heads. More of them repay staging the keys, and fewer share
  /// out more evenly.
  static constexpr std::int64_t kMostLanes = 128;

  Blocking(const AttentionInputs& in, const AttentionShape& shape, std::int64_t longest, int tasks);

  std::int64_t index_bytes() const;
  /// Takes the scratch for its notes, and returns the number of blocks. It does not touch them.
  std::int64_t adopt(std::byte* scratch);
  /// Notes where each sequence starts.
  void index() const;

  QueryBlock operator[](std::int64_t number) const;
  /// A sequence, with none of its queries.
  QueryBlock sequence(std::int64_t index) const;

 private:
  struct Start {
    std::int64_t token;
    std::int64_t block;
  };

  bool is_ragged() const { return shape_.packed && in_.lengths; }

  const AttentionInputs& in_;
  const AttentionShape& shape_;
  std::int64_t group_;  ///< heads of q that share one of k
  std::int64_t height_ = 1;
  std::int64_t heads_ = 1;
  std::int64_t head_sets_ = 1;
  std::int64_t blocks_ = 0;  ///< if no sequence ends inside one
  std::span<Start> starts_;
};

}  // namespace onepass
