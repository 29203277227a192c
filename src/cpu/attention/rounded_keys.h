#pragma once

// The kept keys and values of a call in 16 bits, for the sequences whose products are in integers.

#include <cstdint>

#include "cpu/attention/heads.h"
#include "cpu/attention/mask_index.h"
#include "runtime/buffer.h"

namespace onepass {

class RoundedKeys {
 public:
  RoundedKeys(const AttentionInputs& in, const AttentionShape& shape,
              const AttentionOptions& options, const MaskIndex& mask);

  /// Whether any sequence might be rounded.
  bool is_on() const { return slots_ > 0; }
  /// Whether this one is. That depends on its kept keys alone.
  bool holds(const QueryBlock& block) const;

  /// Takes its memory, or only counts it.
  void allocate(Arena& arena);
  /// For each block, on any threads, once the mask has its index. A block takes as large a part of
  /// the keys as it has of the queries.
  void round(const QueryBlock& block) const;

  KeyRows keys(const QueryBlock& block) const;
  KeyRows values(const QueryBlock& block) const;

 private:
  std::int64_t kept(const QueryBlock& block) const;
  std::int64_t first_slot(const QueryBlock& block) const;

  const AttentionShape& shape_;
  const MaskIndex* mask_;  ///< null without a mask
  Heads k_, v_;
  std::int64_t group_;      ///< heads of q that share one of k
  std::int64_t slots_ = 0;  ///< in each head: one for each key, and a few after each sequence
  float* keys_ = nullptr;
  float* values_ = nullptr;
  float* key_scales_ = nullptr;
  float* value_scales_ = nullptr;
};

}  // namespace onepass
