#pragma once

// What one pass over a mask finds: the keys that some query sees, which are kept, and the span of
// them that each query sees. A mask of padding, of the future or of a window is not read again.

#include <cstddef>
#include <cstdint>

#include "cpu/attention/blocking.h"
#include "cpu/attention/terms.h"
#include "runtime/buffer.h"

namespace onepass {

class MaskIndex {
 public:
  /// The kept keys of one sequence.
  struct Kept {
    const std::int64_t* tokens;  ///< in order
    const std::int64_t* before;  ///< how many of them precede each token, and the sequence's end
  };

  MaskIndex(const AttentionInputs& in, const AttentionShape& shape);

  /// Takes its memory, or only counts it.
  void allocate(Arena& arena);

  // These three build the index, in this order.

  void clear() const;
  /// For each block, on any threads.
  void scan(const QueryBlock& block) const;
  /// For each sequence.
  void finish(const QueryBlock& sequence) const;

  Kept kept(const QueryBlock& block) const;
  /// Its keys are numbered as tokens of the sequence.
  const cpu::Sight& sight(const QueryBlock& block, std::int64_t head, std::int64_t query) const {
    return *sight_at(block, head, query);
  }
  /// Whether some query sees this token's key.
  bool is_seen(const QueryBlock& block, std::int64_t token) const {
    return seen_[first_key(block) + token] != 0;
  }
  const Terms& terms() const { return terms_; }

 private:
  std::int64_t first_key(const QueryBlock& block) const {
    return shape_.packed ? block.start : block.sequence * shape_.keys;
  }
  cpu::Sight* sight_at(const QueryBlock& block, std::int64_t head, std::int64_t query) const {
    const std::int64_t first = shape_.packed ? block.start : block.sequence * shape_.queries;
    return sights_ + (terms_.has_heads() ? head * rows_ : 0) +
           (terms_.has_queries() ? first + query : block.sequence);
  }

  const ConstTensor& positions_;
  const AttentionShape& shape_;
  Terms terms_;

  std::int64_t rows_;  ///< in each head
  std::int64_t keys_;  ///< of all sequences
  cpu::Sight* sights_ = nullptr;
  std::uint8_t* seen_ = nullptr;
  std::int64_t* tokens_ = nullptr;
  std::int64_t* before_ = nullptr;
};

}  // namespace onepass
