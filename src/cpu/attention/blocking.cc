#include "cpu/attention/blocking.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/strided.h"

namespace onepass {
namespace {

constexpr std::int64_t kFewestLanes = 32;
constexpr std::int64_t kBlocksPerTask = 4;

}  // namespace

Blocking::Blocking(const AttentionInputs& in, const AttentionShape& shape, std::int64_t longest,
                   int tasks)
    : in_(in), shape_(shape), group_(shape.heads / shape.kv_heads) {
  const std::int64_t queries = std::max<std::int64_t>(shape.packed ? longest : shape.queries, 1);
  for (std::int64_t lanes = kMostLanes; lanes >= kFewestLanes; lanes /= 2) {
    height_ = std::min(lanes, queries);
    // The heads of a group fill the lanes that a short sequence leaves.
    heads_ = std::min(group_, lanes / height_);
    head_sets_ = shape.kv_heads * ceil_div(group_, heads_);
    const std::int64_t rows = ceil_div(shape.queries, height_);
    blocks_ = (shape.packed ? 1 : shape.sequences) * rows * head_sets_;
    if (tasks == 1 || blocks_ >= kBlocksPerTask * tasks) break;
  }
}

std::int64_t Blocking::index_bytes() const {
  constexpr std::int64_t kStartBytes = sizeof(Start);
  return is_ragged() ? round_up((shape_.sequences + 1) * kStartBytes, kCacheLine) : 0;
}

std::int64_t Blocking::adopt(std::byte* scratch) {
  if (!is_ragged()) return blocks_;
  starts_ = {reinterpret_cast<Start*>(scratch), static_cast<std::size_t>(shape_.sequences + 1)};
  std::int64_t blocks = 0;
  for (std::int64_t i = 0; i < shape_.sequences; ++i) {
    blocks += ceil_div(integer_at(in_.lengths, i), height_) * head_sets_;
  }
  return blocks;
}

void Blocking::index() const {
  if (!is_ragged()) return;
  starts_[0] = {};
  for (std::size_t i = 1; i < starts_.size(); ++i) {
    const std::int64_t length = integer_at(in_.lengths, static_cast<std::int64_t>(i - 1));
    starts_[i] = {starts_[i - 1].token + length,
                  starts_[i - 1].block + ceil_div(length, height_) * head_sets_};
  }
}

QueryBlock Blocking::sequence(std::int64_t index) const {
  QueryBlock block{index, 0, shape_.queries, shape_.keys, 0, 0, 0, 0};
  if (in_.lengths) block.queries = block.keys = integer_at(in_.lengths, index);
  if (is_ragged()) block.start = starts_[static_cast<std::size_t>(index)].token;
  return block;
}

QueryBlock Blocking::operator[](std::int64_t number) const {
  std::int64_t index = 0;
  if (is_ragged()) {
    const auto next = std::ranges::upper_bound(starts_, number, {}, &Start::block);
    index = next - starts_.begin() - 1;
    number -= next[-1].block;
  } else {
    const std::int64_t each = ceil_div(shape_.queries, height_) * head_sets_;
    index = number / each;
    number %= each;
  }
  QueryBlock block = sequence(index);
  const std::int64_t tokens = is_ragged() ? block.queries : shape_.queries;
  const std::int64_t rows = ceil_div(tokens, height_);
  block.first = number % rows * height_;
  block.count = std::min(height_, tokens - block.first);
  const std::int64_t sets = head_sets_ / shape_.kv_heads;
  const std::int64_t in_group = number / rows % sets * heads_;
  block.head = number / rows / sets * group_ + in_group;
  block.heads = std::min(heads_, group_ - in_group);
  return block;
}

}  // namespace onepass
