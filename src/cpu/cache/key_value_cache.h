#pragma once

// One layer's keys and values, rotated over each head and rounded to int8. They lie in blocks that
// never move. Copies and beams share their blocks, and the first to write into one copies it.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "base/checker.h"
#include "base/range.h"
#include "cpu/cache/cache_kernels.h"
#include "cpu/simd/operand.h"

namespace onepass {

inline constexpr Checker kCache("cache");

/// One thread at a time may change it. Its copies are independent of it.
class KeyValueCache {
 public:
  /// A token's slot is its position plus `shift`. That puts the first real token at the start of a
  /// chunk, so the padding before it changes no bit.
  struct Sequence {
    std::int64_t shift = 0;
    std::int64_t first_block = 0;
    std::vector<std::shared_ptr<std::byte>> blocks;
    std::vector<Range> gaps;  ///< the positions that were left out as padding

    /// Those that its blocks have room for.
    Range slots() const {
      return {first_block * cpu::kBlockTokens, std::ssize(blocks) * cpu::kBlockTokens};
    }
    bool lacks(std::int64_t position) const;
  };

  /// What one sequence gets from a call.
  struct Arrival {
    std::vector<Range> runs;  ///< of the call's tokens that will be written, in order
    std::int64_t first_real = 0;
  };

  /// With a window, a query needs only so many tokens, its own among them. Keys are multiplied by
  /// `balance`, [heads, depth] and optional, before they are rotated, and queries are divided by
  /// it. That keeps a large channel from spreading its rounding error over the others. It starts
  /// after the tokens that are `forgotten`.
  KeyValueCache(std::int64_t sequences, std::int64_t heads, std::int64_t depth,
                std::int64_t window = 0, const ConstTensor& balance = {},
                std::int64_t forgotten = 0);

  std::int64_t sequences() const { return std::ssize(sequences_); }
  std::int64_t heads() const { return heads_; }
  const cpu::HeadLayout& layout() const { return layout_; }
  std::int64_t length() const { return length_; }
  /// The first position that has not been forgotten.
  std::int64_t first() const { return first_; }
  /// The first position that the query at `position` needs.
  std::int64_t first_needed(std::int64_t position) const;
  /// No padding was left out from this position on.
  std::int64_t padding_end() const;
  /// The memory of its blocks, each counted once.
  std::int64_t bytes() const;

  /// Makes room for so many more tokens. After an error it is as it was.
  void extend(std::int64_t count, std::span<const Arrival> arrivals);
  /// Takes back what `extend` has added past this length.
  void truncate(std::int64_t length) noexcept;
  /// The same for any length. It is an error if the next query would need a forgotten token.
  void crop(std::int64_t length);
  /// Frees the blocks that the next query does not need.
  void forget();
  /// Sequence i becomes what sequence indices[i] was. No key moves.
  void select(const ConstTensor& indices);

  /// Takes tensors of [sequences, heads, tokens, depth]. Before the `padding_end` of the cache that
  /// they were read from, a token that is all zeros is left out again.
  void append(const ConstTensor& keys, const ConstTensor& values, std::int64_t padding_end = 0);
  /// The positions from first() on, in that form. Padding that was left out gives zeros.
  void read(const Tensor& keys, const Tensor& values) const;

  /// One head of one token.
  struct Entry {
    std::int64_t sequence;
    std::int64_t position;
    std::int64_t head;
    bool is_value;
  };

  /// Bytes that `write` needs, from a cache line on.
  static std::int64_t scratch_bytes(std::int64_t depth) {
    return 6 * round_up(depth, cpu::kLongestChunk);
  }
  /// Into room that `extend` has just made. Threads may write different entries at once.
  void write(const Entry& entry, const float* numbers, std::byte* scratch) const;

  const Sequence& sequence(std::int64_t index) const {
    return sequences_[static_cast<std::size_t>(index)];
  }
  /// Null if the sequence has no such block.
  std::byte* block(const Sequence& sequence, std::int64_t number, std::int64_t head) const {
    const auto index = static_cast<std::size_t>(number - sequence.first_block);
    return index < sequence.blocks.size() ? sequence.blocks[index].get() + head * layout_.bytes()
                                          : nullptr;
  }
  /// What a query for this head is multiplied by.
  const float* inverse_balance(std::int64_t head) const { return balance_of(heads_ + head); }

 private:
  /// Where an entry's scale and numbers are.
  struct Place {
    std::byte* scale;
    std::byte* first;
    std::int64_t pair_stride;
    std::int64_t odd_stride;

    std::byte& operator[](std::int64_t index) const {
      return first[index / 2 * pair_stride + index % 2 * odd_stride];
    }
  };

  Place place_of(const Entry& entry) const;
  const float* balance_of(std::int64_t row) const { return balance_->data() + row * layout_.depth; }
  void grow(Sequence& sequence, std::int64_t count, const Arrival& arrival) const;
  void check_heads(const ConstTensor& keys, const ConstTensor& values, std::int64_t tokens) const;

  std::int64_t heads_;
  cpu::HeadLayout layout_;
  std::int64_t window_;
  std::shared_ptr<const std::vector<float>> balance_;  ///< and then its inverse
  std::vector<Sequence> sequences_;
  std::int64_t length_;
  std::int64_t first_;
};

}  // namespace onepass
