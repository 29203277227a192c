#pragma once

// attention's plan, for its own driver and for callers that share out the pieces themselves.

#include <cstddef>
#include <cstdint>

#include "cpu/attention/blocking.h"
#include "cpu/attention/mask_index.h"
#include "cpu/attention/query_block.h"
#include "runtime/parallel.h"

namespace onepass {

/// The time of a call on one core, in nanoseconds, as task_count takes it.
double attention_work(const AttentionShape& shape, const SequenceTotals& totals);

/// One call, whose arguments have been checked. `in` and `shape` must outlive it. Scratch starts on
/// a cache line, and `prepare` and `run` must be under FloatMode.
class AttentionCall {
 public:
  /// Cuts the call finely enough for so many tasks.
  AttentionCall(const AttentionInputs& in, const Tensor& y, const AttentionOptions& options,
                const AttentionShape& shape, std::int64_t longest, int tasks);
  AttentionCall(const AttentionCall&) = delete;
  AttentionCall& operator=(const AttentionCall&) = delete;

  /// Neither depends on the values of a tensor.
  std::int64_t shared_bytes() const { return blocking_.index_bytes() + allocated_; }
  std::int64_t task_bytes() const { return blocks_.scratch_bytes(); }

  /// Indexes the sequences and the mask, rounds the keys if it may, and returns the number of
  /// pieces. Only the phases that it hands to `share` touch the scratch, so each member of a team
  /// may call it on an object of its own.
  std::int64_t prepare(std::byte* shared, Share share);

  /// For each piece, in any order and on any threads.
  void run(std::int64_t piece, std::byte* own) const { blocks_.run(blocking_[piece], own); }

 private:
  void allocate(Arena& arena);
  void index_mask(std::int64_t pieces, Share share) const;

  const AttentionInputs& in_;
  const AttentionShape& shape_;
  Blocking blocking_;
  MaskIndex mask_;
  RoundedKeys rounded_;
  QueryBlocks blocks_;
  std::int64_t allocated_ = 0;
};

}  // namespace onepass
