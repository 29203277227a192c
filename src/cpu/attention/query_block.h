#pragma once

// Attention for one block of queries, over all their keys. The queries are transposed once, and lie
// across the vectors' lanes; the keys and values pass by in blocks, and are never transposed.

#include <array>
#include <cstddef>
#include <cstdint>

#include "cpu/attention/blocking.h"
#include "cpu/attention/mask_index.h"
#include "cpu/attention/rounded_keys.h"
#include "cpu/gemm/small_product.h"
#include "runtime/buffer.h"
#include "schema/attention.h"

namespace onepass {

/// What the blocks of one call share. Its arguments must have been checked.
class QueryBlocks {
 public:
  QueryBlocks(const AttentionInputs& in, const Tensor& y, const AttentionShape& shape,
              const AttentionOptions& options, const MaskIndex& mask, const RoundedKeys& rounded);

  std::int64_t scratch_bytes() const;
  void run(QueryBlock block, std::byte* scratch) const;

 private:
  /// The keys that some lanes see, numbered as they pass by.
  struct Span {
    std::int64_t first;
    std::int64_t end;
  };

  struct Lane {
    Span span;
    bool needs_mask;  ///< The mask says more than the span does.
  };

  /// What the lanes of a strip see.
  struct Reach {
    Span any;
    Span all;
    bool needs_mask;
    bool has_sums;
  };

  /// One task's scratch. A lane is one query in one head.
  struct Space {
    float* rows;            ///< [lane][depth]: on the way in and out
    float* queries;         ///< [strip][depth][lane in the strip]
    float* sums;            ///< [strip][value depth][lane in the strip]
    std::byte** lane_rows;  ///< [lane]: in a tensor, or in `rows`
    float* maxima;
    float* totals;
    Lane* lanes;
    Reach* reaches;  ///< [strip]
    float* keys;     ///< [key][depth]
    float* values;   ///< [key][value depth]
    float* scores;   ///< [key][lane in the strip]
    float* keep;
    float* firsts;
    float* ends;
    std::int64_t* places;  ///< [key]
    float* term_rows;      ///< [lane in the strip][key]
    float* bias;           ///< like the scores
    float* mask;
    float* query_pairs;  ///< like the queries, in half of their rows
    float* query_scales;
    float* weight_scales;
  };

  /// One pass of the keys before a block's queries.
  struct Pass {
    const QueryBlock& block;
    const Space& space;
    /// It is for the blind lanes: those whose keys are all hidden, some by finite terms. Those
    /// terms are only added, and no key is dropped.
    bool is_blind;
    const std::int64_t* kept;  ///< the keys' tokens, unless all pass by
    bool in_int16 = false;
    std::int64_t width = 0;  ///< of a strip: a whole one, or half
  };

  /// Some lanes, and some keys.
  struct Strip {
    std::int64_t lane;
    std::int64_t lanes;
    std::int64_t key;
    std::int64_t keys;
    KeyRows k;
    KeyRows v;
  };

  /// Where a lane is in scratch that has so many rows for each strip.
  std::int64_t column_of(std::int64_t lane, std::int64_t rows) const {
    const std::int64_t in_strip = lane & (widths_.strip - 1);
    return (lane - in_strip) * rows + in_strip;
  }

  Space allocate_space(Arena& arena) const;
  void read_queries(const QueryBlock& block, const Space& space) const;
  /// Sets the spans, and returns whether any lane is blind.
  bool find_spans(const Pass& pass) const;
  /// Chooses the width, sets the reaches, and returns the keys that any lane sees.
  Span find_reaches(Pass& pass) const;
  void pass_keys(Pass pass) const;
  /// Where they lie, if that is wanted and can be, or else copied to `staged`.
  KeyRows read_keys(const Pass& pass, const Heads& heads, Span keys, bool in_place,
                    float* staged) const;
  /// Those of a block, as the pass multiplies them.
  std::array<KeyRows, 2> stage_keys(const Pass& pass, Span keys) const;
  /// Into `term_rows`.
  void read_terms(const Pass& pass, const Terms& terms, const Strip& strip) const;
  void attend(const Pass& pass, const Strip& strip, Reach& reach) const;
  void write_results(const Pass& pass) const;

  const AttentionInputs& in_;
  const AttentionShape& shape_;
  const MaskIndex& mask_;
  const RoundedKeys& rounded_;
  Terms bias_;
  Heads q_, k_, v_, y_;
  float scale_;
  double softcap_;
  bool causal_;
  std::int64_t depth_;  ///< rounded up, as transposing needs
  std::int64_t value_depth_;
  cpu::ProductWidths widths_ = cpu::product_widths();
};

}  // namespace onepass
