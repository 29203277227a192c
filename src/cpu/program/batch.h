#pragma once

// The rows of one call, and the sequences that they form.

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "base/range.h"
#include "cpu/program/steps.h"
#include "cpu/simd/operand.h"

namespace onepass::program {

/// Rows are numbered through all sequences, whether they are packed or batched.
class Batch {
 public:
  /// Checks the lengths and the positions. The tensors' memory must have been checked.
  Batch(const Inputs& inputs, std::span<const Tensor> outputs);

  const Inputs& in;
  const std::span<const Tensor> out;

  const ConstTensor& operand(int index) const {
    return in.operands[static_cast<std::size_t>(index)];
  }
  KeyValueCache& cache(int index) const { return *in.caches[static_cast<std::size_t>(index)]; }
  /// A cache's length before the call.
  std::int64_t past(int index) const { return pasts_[static_cast<std::size_t>(index)]; }
  /// In each sequence, with its padding.
  std::int64_t tokens() const { return is_packed() ? in.padded_length : longest_; }
  bool is_packed() const { return in.rows[0].shape.rank() == 2; }
  std::int64_t rows() const { return start(sequences_); }
  std::int64_t sequences() const { return sequences_; }
  std::int64_t longest() const { return longest_; }
  /// The greatest place of a row in the padded batch that the operands describe, or -1.
  std::int64_t last_position() const { return last_position_; }

  /// A sequence's first row. That of the one past the last is rows().
  std::int64_t start(std::int64_t sequence) const {
    return starts_.empty() ? sequence * longest_ : starts_[static_cast<std::size_t>(sequence)];
  }
  Range rows_of(Range sequences) const {
    return {start(sequences.first), start(sequences.end()) - start(sequences.first)};
  }
  std::int64_t sequence_of(std::int64_t row) const {
    return starts_.empty() ? row / longest_
                           : std::ranges::upper_bound(starts_, row) - starts_.begin() - 1;
  }

  /// Calls body(sequence, rows) for each part of `rows` that lies in one sequence.
  template <class Body>
  void for_each_sequence(Range rows, const Body& body) const {
    for (std::int64_t row = rows.first; row < rows.end();) {
      const std::int64_t sequence = sequence_of(row);
      const std::int64_t end = std::min(rows.end(), start(sequence + 1));
      body(sequence, Range{row, end - row});
      row = end;
    }
  }

 private:
  std::int64_t sequences_;
  std::int64_t longest_;
  std::int64_t last_position_;
  std::vector<std::int64_t> starts_;  ///< only with lengths
  std::vector<std::int64_t> pasts_;
};

/// A row input or a result as the kernels can use it. It is absent unless the tensor is float32,
/// with contiguous rows at one stride.
cpu::Operand plain_rows(const ConstTensor& tensor);

}  // namespace onepass::program
