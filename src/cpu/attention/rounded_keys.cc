#include "cpu/attention/rounded_keys.h"

#include <algorithm>
#include <array>

#include "cpu/attention/int16_kernels.h"
#include "cpu/gemm/small_product.h"

namespace onepass {
namespace {

using cpu::kRoundedRows;

/// In a shorter sequence, rounding takes more time than it saves.
constexpr std::int64_t kLeastRoundedKeys = 96;

bool suits_int16(std::int64_t depth) {
  return depth % cpu::kInt16HeadStep == 0 && depth <= cpu::kLargestInt16Head;
}

}  // namespace

RoundedKeys::RoundedKeys(const AttentionInputs& in, const AttentionShape& shape,
                         const AttentionOptions& options, const MaskIndex& mask)
    : shape_(shape),
      mask_(in.mask ? &mask : nullptr),
      k_(in.k, shape.depth),
      v_(in.v, shape.value_depth),
      group_(shape.heads / shape.kv_heads) {
  if (options.quantize && shape.keys >= kLeastRoundedKeys && suits_int16(shape.depth) &&
      suits_int16(shape.value_depth) && cpu::pairs_are_quicker()) {
    slots_ = round_up((shape.packed ? 1 : shape.sequences) * shape.keys, kRoundedRows) +
             kRoundedRows * shape.sequences;
  }
}

std::int64_t RoundedKeys::kept(const QueryBlock& block) const {
  return mask_ != nullptr ? mask_->kept(block).before[block.keys] : block.keys;
}

bool RoundedKeys::holds(const QueryBlock& block) const {
  return is_on() && kept(block) >= kLeastRoundedKeys;
}

void RoundedKeys::allocate(Arena& arena) {
  const std::int64_t rows = shape_.kv_heads * slots_;
  keys_ = arena.take<float>(rows * k_.depth / 2);
  values_ = arena.take<float>(rows * v_.depth / 2);
  key_scales_ = arena.take<float>(rows);
  value_scales_ = arena.take<float>(rows);
}

std::int64_t RoundedKeys::first_slot(const QueryBlock& block) const {
  const std::int64_t token = shape_.packed ? block.start : block.sequence * shape_.keys;
  return block.head / group_ * slots_ + round_up(token, kRoundedRows) +
         kRoundedRows * block.sequence;
}

KeyRows RoundedKeys::keys(const QueryBlock& block) const {
  const std::int64_t slot = first_slot(block);
  return {keys_ + slot * k_.depth / 2, k_.depth / 2, key_scales_ + slot};
}

KeyRows RoundedKeys::values(const QueryBlock& block) const {
  const std::int64_t slot = first_slot(block);
  return {values_ + slot * v_.depth / 2, v_.depth, value_scales_ + slot, 1};
}

void RoundedKeys::round(const QueryBlock& block) const {
  if (block.head % group_ != 0 || block.first >= block.queries || !holds(block)) return;
  const std::int64_t count = kept(block);
  const std::int64_t head = block.head / group_;
  const std::int64_t* const tokens = mask_ != nullptr ? mask_->kept(block).tokens : nullptr;
  const auto key_at = [&](std::int64_t query) {
    return round_up(count * std::min(query, block.queries) / block.queries, kRoundedRows);
  };
  std::array<std::array<float, cpu::kLargestInt16Head>, kRoundedRows>
      staged;  // NOLINT(*-member-init)
  const auto rows_at = [&](const Heads& heads, std::int64_t key) {
    const auto token = [&](std::int64_t index) {
      // The last key fills its group.
      index = std::min(index, count - 1);
      return tokens != nullptr ? tokens[index] : index;
    };
    cpu::HeadRows rows{.depth = heads.depth};
    for (std::size_t row = 0; row < staged.size(); ++row, ++key) {
      const std::byte* const ahead = heads.address(block, token(key + 2 * kRoundedRows), head);
      for (std::int64_t line = 0; heads.is_direct && line < 4 * heads.depth; line += kCacheLine) {
        __builtin_prefetch(ahead + line);
      }
      if (!heads.is_direct) heads.at(block, token(key), head).read(heads.depth, staged[row].data());
      rows.data[row] = heads.is_direct
                           ? reinterpret_cast<const float*>(heads.address(block, token(key), head))
                           : staged[row].data();
    }
    return rows;
  };
  const std::int64_t end = key_at(block.first + block.count);
  for (std::int64_t key = key_at(block.first); key < end; key += kRoundedRows) {
    const std::int64_t slot = first_slot(block) + key;
    cpu::round_keys(rows_at(k_, key), keys_ + slot * k_.depth / 2, key_scales_ + slot);
    cpu::round_values(rows_at(v_, key), values_ + slot * v_.depth / 2, value_scales_ + slot);
  }
}

}  // namespace onepass
