#pragma once

// Attention over a cache, for some queries in the heads that share their keys. The keys pass by in
// chunks that are fixed within their sequence, and a query's sums over them are merged in order. So
// its bits depend neither on the other queries nor on which threads took the chunks.

#include <cstddef>
#include <cstdint>

#include "cpu/attention/terms.h"
#include "cpu/cache/key_value_cache.h"
#include "onepass/attention.h"
#include "runtime/buffer.h"

namespace onepass {

/// What the queries of one call share. It must have been checked.
struct CachedInputs {
  const KeyValueCache& cache;
  AttentionOptions options;
  Range keys;           ///< their positions, which the last axis of the mask and the bias follows
  std::int64_t tokens;  ///< in each sequence of the call, with its padding
  const ConstTensor& mask;
  const ConstTensor& bias;
  const ConstTensor& positions;  ///< of packed queries among those tokens
};

/// Neighbouring queries of one sequence. Each has a lane for each head of its group.
struct QueryGroup {
  std::int64_t sequence;
  std::int64_t start;  ///< of the sequence among packed rows
  Range queries;
  std::int64_t head;  ///< of the keys
  cpu::Operand q;     ///< These two start at the first of its queries.
  cpu::Operand y;
};

class CachedAttention {
 public:
  /// For groups of up to so many queries.
  CachedAttention(const CachedInputs& in, std::int64_t queries);

  /// The most chunks that a sequence's keys touch.
  std::int64_t chunks() const { return ceil_div(in_.keys.count, cpu::kChunkKeys) + 1; }
  std::int64_t scratch_bytes() const;
  /// What a group keeps between `sum` and `merge`.
  std::int64_t partial_bytes() const { return lanes_ * chunks() * 4 * partial_stride_; }

  void run(const QueryGroup& group, std::byte* scratch) const;
  /// The same in two steps. The first takes one of so many parts of the chunks.
  void sum(const QueryGroup& group, std::int64_t part, std::int64_t parts, std::byte* partials,
           std::byte* scratch) const;
  void merge(const QueryGroup& group, const std::byte* partials, std::byte* scratch) const;

  /// What one row of the mask shows of some positions.
  cpu::Sight sight(std::int64_t sequence, std::int64_t head, std::int64_t place, Range keys) const;
  /// The positions that a query may see, before any mask.
  Range reach(std::int64_t place) const;

 private:
  /// One query in one head.
  struct Lane {
    Range slots;
    bool needs_mask;  ///< The mask says more than the slots do.
    bool is_blind;    ///< All its keys are hidden, some by finite terms, which are then only added.
    std::int64_t mask_row;
    std::int64_t bias_row;
  };

  struct Space {
    Lane* lanes;
    std::int16_t* queries;  ///< [lane][width]
    float* query_scales;
    float* row;
    float* scores;  ///< [lane of the tile][key]
    float* terms;
    float* value_scales;
    std::int16_t* weights;  ///< like the scores
    float* partials;        ///< [lane of the tile]: a ChunkSum, and its sums a cache line on
    float* merged;          ///< [lane], in the same form
  };

  Space allocate_space(Arena& arena) const;
  /// The numbers of the chunks that the call's keys touch.
  Range chunks_of(const QueryGroup& group) const;
  Lane find_lane(const QueryGroup& group, std::int64_t place, std::int64_t head) const;
  void read_queries(const QueryGroup& group, const Space& space) const;
  /// Sums each tile of lanes that sees some of each chunk into partials_of(lane, chunk), and then
  /// calls body(tile).
  template <class PartialsOf, class Body>
  void pass_chunks(const QueryGroup& group, const Space& space, Range chunks,
                   const PartialsOf& partials_of, const Body& body) const;
  void adjust_scores(const Lane& lane, Range slots, std::int64_t shift, float* scores,
                     float* terms) const;
  void start_merging(const QueryGroup& group, const Space& space) const;
  void merge_partial(const float* partial, float* merged) const;
  void write_results(const QueryGroup& group, const Space& space) const;

  const CachedInputs in_;
  const cpu::HeadLayout layout_;
  Terms mask_;
  Terms bias_;
  std::int64_t group_;  ///< heads of q that share one of k
  std::int64_t lanes_;
  std::int64_t partial_stride_;  ///< in floats
};

}  // namespace onepass
