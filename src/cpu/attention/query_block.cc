#include "cpu/attention/query_block.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "cpu/attention/softmax_kernels.h"
#include "cpu/simd/convert.h"

namespace onepass {
namespace {

/// Keys at a time. The blocks start at a sequence's first key, whatever else the call holds.
constexpr std::int64_t kKeyBlock = 72;
constexpr std::int64_t kWidestStrip = cpu::kLongestChunk;

/// Bytes from one index to the next, or 0 along an axis that broadcasts.
std::int64_t broadcast_stride(const ConstTensor& tensor, int axis) {
  const bool repeats = -axis > tensor.shape.rank() || tensor.shape[axis] == 1;
  return repeats ? 0 : tensor.stride(axis) * size_of(tensor.dtype);
}

}  // namespace

QueryBlocks::Heads::Heads(const ConstTensor& given, std::int64_t depth) : tensor(given) {
  const int rank = given.shape.rank();
  const std::int64_t size = size_of(given.dtype);
  sequence_stride = rank == 2 ? 0 : given.stride(0) * size;
  token_stride = given.stride(rank == 2 ? 0 : 1) * size;
  head_stride = (rank == 4 ? given.stride(2) : given.stride(-1) * depth) * size;
}

Line QueryBlocks::Heads::at(const QueryBlock& block, std::int64_t token, std::int64_t head) const {
  return {tensor, block.sequence * sequence_stride + (block.start + token) * token_stride +
                      head * head_stride};
}

QueryBlocks::QueryBlocks(const AttentionInputs& in, const Tensor& y, const AttentionShape& shape,
                         const AttentionOptions& options, std::int64_t most_lanes)
    : in_(in),
      shape_(shape),
      q_(in.q, shape.depth),
      k_(in.k, shape.depth),
      v_(in.v, shape.value_depth),
      y_(y, shape.value_depth),
      scale_(static_cast<float>(
          options.scale.value_or(1 / std::sqrt(static_cast<double>(shape.depth))))),
      causal_(options.causal),
      capacity_(round_up(most_lanes, kWidestStrip)),
      depth_(round_up(shape.depth, 4)),
      value_depth_(round_up(shape.value_depth, 4)) {}

QueryBlocks::Space QueryBlocks::allocate_space(Arena& arena) const {
  const std::int64_t tile = kKeyBlock * widths_.strip;
  return {.rows = arena.take<float>(capacity_ * std::max(depth_, value_depth_)),
          .queries = arena.take<float>(capacity_ * depth_),
          .sums = arena.take<float>(capacity_ * value_depth_),
          .maxima = arena.take<float>(capacity_),
          .totals = arena.take<float>(capacity_),
          .keys = arena.take<float>(kKeyBlock * depth_),
          .values = arena.take<float>(kKeyBlock * value_depth_),
          .scores = arena.take<float>(tile),
          .keep = arena.take<float>(widths_.strip),
          .last = arena.take<float>(widths_.strip),
          .bias_rows = arena.take<float>(in_.bias ? tile : 0),
          .bias = arena.take<float>(in_.bias ? tile : 0)};
}

std::int64_t QueryBlocks::scratch_bytes() const {
  Arena counter;
  allocate_space(counter);
  return counter.used();
}

std::int64_t QueryBlocks::keys_seen(const QueryBlock& block, std::int64_t end) const {
  if (!causal_) return block.keys;
  const std::int64_t seen = block.first + std::min(end, block.count) + block.keys - block.queries;
  return std::max<std::int64_t>(seen, 0);
}

void QueryBlocks::run(QueryBlock block, std::byte* scratch) const {
  const std::int64_t real = std::clamp<std::int64_t>(block.queries - block.first, 0, block.count);
  for (std::int64_t token = block.first + real; token < block.first + block.count; ++token) {
    for (std::int64_t head = block.head; head < block.head + block.heads; ++head) {
      y_.at(block, token, head).clear(shape_.value_depth);
    }
  }
  if (real == 0) return;
  block.count = real;

  Arena arena(scratch);
  const Space space = allocate_space(arena);
  read_queries(block, space);
  const std::int64_t lanes = block.count * block.heads;
  const std::int64_t kv_head = block.head / (shape_.heads / shape_.kv_heads);
  const std::int64_t keys = keys_seen(block, lanes);
  // The first block of keys runs even if it is empty, as it clears the sums.
  for (std::int64_t key = 0; key < keys || key == 0; key += kKeyBlock) {
    const std::int64_t count = std::min(kKeyBlock, keys - key);
    if (count > 0) {
      k_.at(block, key, kv_head).read({count, shape_.depth}, k_.token_stride, space.keys, depth_);
      v_.at(block, key, kv_head)
          .read({count, shape_.value_depth}, v_.token_stride, space.values, value_depth_);
    }
    for (std::int64_t lane = 0; lane < lanes; lane += widths_.strip) {
      const std::int64_t seen = std::min(count, keys_seen(block, lane + widths_.strip) - key);
      if (seen <= 0 && key > 0) continue;
      attend(block, space, {lane, std::min(widths_.strip, lanes - lane), key, seen});
    }
  }
  write_results(block, space);
}

void QueryBlocks::read_queries(const QueryBlock& block, const Space& space) const {
  for (std::int64_t head = 0; head < block.heads; ++head) {
    q_.at(block, block.first, block.head + head)
        .read({block.count, shape_.depth}, q_.token_stride,
              space.rows + head * block.count * depth_, depth_);
  }
  const std::int64_t lanes = block.count * block.heads;
  const std::int64_t padded = round_up(lanes, widths_.vector);
  std::fill(space.rows + lanes * depth_, space.rows + padded * depth_, 0.0F);
  for (std::int64_t lane = 0; lane < lanes; lane += widths_.strip) {
    const cpu::Columns queries{space.queries + lane * depth_, widths_.strip, shape_.depth,
                               std::min(widths_.strip, padded - lane)};
    cpu::transpose(space.rows + lane * depth_, depth_, {queries.count, depth_}, queries.data,
                   queries.stride);
    cpu::multiply_columns(queries, scale_);
  }
  std::fill_n(space.maxima, padded, std::numeric_limits<float>::lowest());
  std::fill_n(space.totals, padded, 0.0F);
}

void QueryBlocks::read_bias(const QueryBlock& block, const Space& space, const Strip& strip) const {
  const ConstTensor& bias = in_.bias;
  const auto position = [&](std::int64_t token) {
    return in_.positions ? integer_at(in_.positions, block.start + token) : token;
  };
  const std::int64_t key_stride = broadcast_stride(bias, -1);
  const std::int64_t first_key = position(strip.key);
  bool is_run = key_stride != 0;
  for (std::int64_t key = 1; in_.positions && is_run && key < strip.keys; ++key) {
    is_run = position(strip.key + key) - key == first_key;
  }
  for (std::int64_t done = 0; done < strip.lanes; ++done) {
    const std::int64_t lane = strip.lane + done;
    const std::int64_t row =
        block.sequence * broadcast_stride(bias, -4) +
        (block.head + lane / block.count) * broadcast_stride(bias, -3) +
        position(block.first + lane % block.count) * broadcast_stride(bias, -2);
    float* const to = space.bias_rows + done * kKeyBlock;
    if (is_run) {
      Line(bias, row + first_key * key_stride).read(strip.keys, to);
      continue;
    }
    for (std::int64_t key = 0; key < strip.keys; ++key) {
      to[key] =
          load_float(bytes_of(bias) + row + position(strip.key + key) * key_stride, bias.dtype);
    }
  }
  cpu::transpose(space.bias_rows, kKeyBlock, {strip.lanes, strip.keys}, space.bias, widths_.strip);
}

void QueryBlocks::attend(const QueryBlock& block, const Space& space, const Strip& strip) const {
  const std::int64_t stride = widths_.strip;
  const cpu::Columns scores{space.scores, stride, strip.keys, strip.lanes};
  cpu::multiply_floats({strip.keys, strip.lanes, shape_.depth, space.keys, depth_, 1,
                        space.queries + strip.lane * depth_, stride, space.scores, stride});
  if (in_.bias && strip.keys > 0) {
    read_bias(block, space, strip);
    cpu::add_scores(scores, space.bias);
  }
  const std::int64_t earliest = block.heads == 1 ? strip.lane : 0;
  if (keys_seen(block, earliest + 1) < strip.key + strip.keys) {
    for (std::int64_t lane = 0; lane < round_up(strip.lanes, widths_.vector); ++lane) {
      const std::int64_t query = (strip.lane + lane) % block.count;
      space.last[lane] = static_cast<float>(keys_seen(block, query + 1) - 1 - strip.key);
    }
    cpu::mask_scores(scores, space.last);
  }
  cpu::softmax_step(scores, {space.maxima + strip.lane, space.totals + strip.lane, space.keep});
  cpu::multiply_floats({shape_.value_depth, strip.lanes, strip.keys, space.values, 1, value_depth_,
                        space.scores, stride, space.sums + strip.lane * value_depth_, stride,
                        strip.key == 0 ? nullptr : space.keep});
}

void QueryBlocks::write_results(const QueryBlock& block, const Space& space) const {
  const std::int64_t lanes = block.count * block.heads;
  for (std::int64_t lane = 0; lane < lanes; lane += widths_.strip) {
    const cpu::Columns sums{space.sums + lane * value_depth_, widths_.strip, shape_.value_depth,
                            std::min(widths_.strip, lanes - lane)};
    cpu::divide_columns(sums, space.totals + lane);
    cpu::transpose(sums.data, sums.stride, {sums.rows, sums.count},
                   space.rows + lane * value_depth_, value_depth_);
  }
  for (std::int64_t head = 0; head < block.heads; ++head) {
    y_.at(block, block.first, block.head + head)
        .write({block.count, shape_.value_depth}, y_.token_stride,
               space.rows + head * block.count * value_depth_, value_depth_);
  }
}

}  // namespace onepass
