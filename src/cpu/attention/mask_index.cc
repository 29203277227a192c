#include "cpu/attention/mask_index.h"

#include <algorithm>
#include <array>

namespace onepass {

MaskIndex::MaskIndex(const AttentionInputs& in, const AttentionShape& shape)
    : positions_(in.positions),
      shape_(shape),
      terms_(in.mask),
      rows_(terms_.has_queries() ? (shape.packed ? 1 : shape.sequences) * shape.queries
                                 : shape.sequences),
      keys_((shape.packed ? 1 : shape.sequences) * shape.keys) {}

void MaskIndex::allocate(Arena& arena) {
  sights_ = arena.take<cpu::Sight>((terms_.has_heads() ? shape_.heads : 1) * rows_);
  seen_ = arena.take<std::uint8_t>(keys_);
  tokens_ = arena.take<std::int64_t>(keys_);
  before_ = arena.take<std::int64_t>(keys_ + shape_.sequences);
}

void MaskIndex::clear() const { std::fill_n(seen_, keys_, 0); }

void MaskIndex::scan(const QueryBlock& block) const {
  // Of the blocks that have the same rows of the mask, the first scans them.
  const std::int64_t last_head = terms_.has_heads() ? block.head + block.heads : 1;
  const std::int64_t last_query =
      std::min(block.queries, terms_.has_queries() ? block.first + block.count : 1);
  if (block.head >= last_head || block.first >= last_query) return;
  for (std::int64_t head = block.head; head < last_head; ++head) {
    std::fill_n(sight_at(block, head, block.first), last_query - block.first, cpu::Sight{});
  }
  for (std::int64_t key = 0; key < block.keys; key += Terms::kScanned) {
    const std::int64_t count = std::min(Terms::kScanned, block.keys - key);
    std::array<std::int64_t, Terms::kScanned> buffer;
    std::int64_t* const places = buffer.data();
    for (std::int64_t i = 0; i < count; ++i) places[i] = place_of(positions_, block.start, key + i);
    const Places keys(places, count);
    std::array<std::uint8_t, Terms::kScanned> seen{};
    for (std::int64_t head = block.head; head < last_head; ++head) {
      for (std::int64_t query = block.first; query < last_query; ++query) {
        terms_.scan(terms_.row(block.sequence, head, place_of(positions_, block.start, query)),
                    keys, key, seen.data(), *sight_at(block, head, query));
      }
    }
    std::uint8_t* const shared = seen_ + first_key(block) + key;
    for (std::size_t i = 0; i < static_cast<std::size_t>(count); ++i) {
      if (seen[i] != 0) __atomic_store_n(shared + i, 1, __ATOMIC_RELAXED);
    }
  }
}

void MaskIndex::finish(const QueryBlock& sequence) const {
  std::int64_t* const tokens = tokens_ + first_key(sequence);
  std::int64_t* const before = before_ + first_key(sequence) + sequence.sequence;
  std::int64_t count = 0;
  for (std::int64_t token = 0; token < sequence.keys; ++token) {
    before[token] = count;
    if (is_seen(sequence, token)) tokens[count++] = token;
  }
  before[sequence.keys] = count;
}

MaskIndex::Kept MaskIndex::kept(const QueryBlock& block) const {
  return {tokens_ + first_key(block), before_ + first_key(block) + block.sequence};
}

}  // namespace onepass
