#include "cpu/cache/cached_attention.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#include "cpu/attention/softmax_kernels.h"
#include "cpu/quantize/quantize_kernels.h"
#include "cpu/simd/row_scale.h"

namespace onepass {
namespace {

using cpu::kBlockTokens;
using cpu::kCacheRows;
using cpu::kChunkKeys;

/// Floats before a partial's sums.
constexpr std::int64_t kPartialHeader = kCacheLine / 4;

// NOLINTNEXTLINE(readability-non-const-parameter)
cpu::ChunkSum& header_of(float* partial) { return *reinterpret_cast<cpu::ChunkSum*>(partial); }

}  // namespace

CachedAttention::CachedAttention(const CachedInputs& in, std::int64_t queries)
    : in_(in),
      layout_(in.cache.layout()),
      mask_(in.mask),
      bias_(in.bias),
      group_(in.options.num_heads / in.cache.heads()),
      lanes_(queries * group_),
      partial_stride_(kPartialHeader + layout_.width) {}

CachedAttention::Space CachedAttention::allocate_space(Arena& arena) const {
  return {.lanes = arena.take<Lane>(lanes_),
          .queries = arena.take<std::int16_t>(lanes_ * layout_.width),
          .query_scales = arena.take<float>(lanes_),
          .row = arena.take<float>(round_up(layout_.depth, cpu::kLongestChunk)),
          .scores = arena.take<float>(kCacheRows * kChunkKeys + cpu::kLongestChunk),
          .terms = arena.take<float>(kChunkKeys + cpu::kLongestChunk),
          .value_scales = arena.take<float>(kChunkKeys),
          .weights = arena.take<std::int16_t>(kCacheRows * kChunkKeys),
          .partials = arena.take<float>(kCacheRows * partial_stride_),
          .merged = arena.take<float>(lanes_ * partial_stride_)};
}

std::int64_t CachedAttention::scratch_bytes() const {
  Arena counter;
  allocate_space(counter);
  return counter.used();
}

Range CachedAttention::reach(std::int64_t place) const {
  const std::int64_t hidden = in_.options.causal ? in_.tokens - 1 - place : 0;
  return {in_.keys.first, std::max<std::int64_t>(in_.keys.count - hidden, 0)};
}

cpu::Sight CachedAttention::sight(std::int64_t sequence, std::int64_t head, std::int64_t place,
                                  Range keys) const {
  if (!in_.mask) return {keys.first, keys.end(), keys.count};
  cpu::Sight found;
  std::array<std::uint8_t, Terms::kScanned> seen{};
  for (std::int64_t key = keys.first; key < keys.end(); key += Terms::kScanned) {
    const Places places(Range{key - in_.keys.first, std::min(Terms::kScanned, keys.end() - key)});
    mask_.scan(mask_.row(sequence, head, place), places, key, seen.data(), found);
  }
  return found;
}

Range CachedAttention::chunks_of(const QueryGroup& group) const {
  const std::int64_t shift = in_.cache.sequence(group.sequence).shift;
  const std::int64_t first = (in_.keys.first + shift) / kChunkKeys;
  return {first, ceil_div(in_.keys.end() + shift, kChunkKeys) - first};
}

CachedAttention::Lane CachedAttention::find_lane(const QueryGroup& group, std::int64_t place,
                                                 std::int64_t head) const {
  const KeyValueCache::Sequence& sequence = in_.cache.sequence(group.sequence);
  const Range all = reach(place);
  const cpu::Sight seen = sight(group.sequence, head, place, all);
  const bool is_blind = seen.count == 0 && seen.has_finite;
  const Range keys = is_blind ? all : Range{seen.first, seen.end - seen.first};
  return {.slots = common_part({keys.first + sequence.shift, keys.count}, sequence.slots()),
          .needs_mask = is_blind || seen.adds || seen.count != keys.count,
          .is_blind = is_blind,
          .mask_row = mask_.row(group.sequence, head, place),
          .bias_row = 0};
}

void CachedAttention::read_queries(const QueryGroup& group, const Space& space) const {
  const std::int64_t depth = layout_.depth;
  const cpu::Operand balance = cpu::float_rows(in_.cache.inverse_balance(group.head));
  const auto scale =
      static_cast<float>(in_.options.scale.value_or(1 / std::sqrt(static_cast<double>(depth))));
  for (std::int64_t lane = 0; lane < group.queries.count * group_; ++lane) {
    const std::int64_t query = lane / group_;
    const std::int64_t head = group.head * group_ + lane % group_;
    const std::int64_t place = place_of(in_.positions, group.start, group.queries.first + query);
    const bool is_like_last = lane % group_ > 0 && !mask_.has_heads();
    space.lanes[lane] = is_like_last ? space.lanes[lane - 1] : find_lane(group, place, head);
    space.lanes[lane].bias_row = bias_.row(group.sequence, head, place);
    const cpu::Operand q = group.q.row(query).column(head * depth);
    const cpu::RowScale scaling =
        cpu::row_scale(cpu::smooth_and_rotate({q, {}, balance, true}, depth, space.row), INT16_MAX);
    // An odd head's last pair meets a zero in each key.
    cpu::round_to_int16(space.row, 2 * layout_.pairs, scaling.multiplier,
                        space.queries + lane * layout_.width);
    space.query_scales[lane] = scaling.scale * scale;
  }
}

void CachedAttention::adjust_scores(const Lane& lane, Range slots, std::int64_t shift,
                                    float* scores, float* terms) const {
  if (!in_.bias && !lane.needs_mask) return;
  const Places keys(Range{slots.first - shift - in_.keys.first, slots.count});
  const cpu::Columns row{scores, 0, 1, slots.count};
  if (in_.bias) {
    bias_.read(lane.bias_row, keys, terms);
    cpu::add_scores(row, terms);
  }
  if (lane.needs_mask) {
    mask_.read(lane.mask_row, keys, terms);
    (lane.is_blind ? cpu::add_scores : cpu::add_mask)(row, terms);
  }
}

template <class PartialsOf, class Body>
void CachedAttention::pass_chunks(const QueryGroup& group, const Space& space, Range chunks,
                                  const PartialsOf& partials_of, const Body& body) const {
  const KeyValueCache::Sequence& sequence = in_.cache.sequence(group.sequence);
  const std::int64_t lanes = group.queries.count * group_;
  cpu::Chunk chunk{layout_};
  for (std::int64_t number = chunks.first; number < chunks.end(); ++number) {
    const Range slots{number * kChunkKeys, kChunkKeys};
    for (std::size_t index = 0; index < chunk.blocks.size(); ++index) {
      const auto block = number * cpu::kChunkBlocks + static_cast<std::int64_t>(index);
      chunk.blocks[index] = in_.cache.block(sequence, block, group.head);
      chunk.next[index] = in_.cache.block(sequence, block + cpu::kChunkBlocks, group.head);
    }
    for (std::int64_t first = 0; first < lanes; first += kCacheRows) {
      const Range tile{first, std::min(kCacheRows, lanes - first)};
      std::int64_t start = kChunkKeys;
      std::int64_t end = 0;
      for (std::int64_t lane = tile.first; lane < tile.end(); ++lane) {
        const Range own = common_part(space.lanes[lane].slots, slots);
        if (own.count == 0) continue;
        start = std::min(start, own.first - slots.first);
        end = std::max(end, own.end() - slots.first);
      }
      if (start >= end) continue;
      chunk.first = start / kBlockTokens;
      chunk.end = ceil_div(end, kBlockTokens);
      start -= start % cpu::kLongestChunk;
      end = round_up(end, cpu::kLongestChunk);

      cpu::score_keys({space.queries + first * layout_.width, layout_.width, tile.count},
                      space.query_scales + first, chunk, space.scores);
      if (in_.options.softcap > 0) {
        cpu::cap_scores({space.scores + start, kChunkKeys, tile.count, end - start},
                        in_.options.softcap);
      }
      for (std::int64_t index = chunk.first; index < chunk.end; ++index) {
        std::memcpy(space.value_scales + index * kBlockTokens,
                    chunk.blocks[static_cast<std::size_t>(index)] + layout_.values(),
                    cpu::HeadLayout::kScaleBytes);
      }
      float* const partials = partials_of(first, number);
      // Last to first, as a row's adjustments may run over into the next row.
      for (std::int64_t row = tile.count - 1; row >= 0; --row) {
        const Lane& lane = space.lanes[first + row];
        const Range own = common_part(lane.slots, slots);
        const std::int64_t skipped = own.count == 0 ? start : own.first - slots.first;
        float* const scores = space.scores + row * kChunkKeys;
        if (own.count > 0) adjust_scores(lane, own, sequence.shift, scores + skipped, space.terms);
        std::fill(scores + start, scores + skipped, -std::numeric_limits<float>::infinity());
        std::fill(scores + skipped + own.count, scores + end,
                  -std::numeric_limits<float>::infinity());
        header_of(partials + row * partial_stride_) =
            cpu::weigh_keys(scores + start, space.value_scales + start, end - start,
                            space.weights + row * kChunkKeys + start);
      }
      cpu::sum_values({space.weights, kChunkKeys, tile.count}, chunk, partials + kPartialHeader,
                      partial_stride_);
      body(tile);
    }
  }
}

void CachedAttention::start_merging(const QueryGroup& group, const Space& space) const {
  std::fill_n(space.merged, group.queries.count * group_ * partial_stride_, 0.0F);
}

void CachedAttention::merge_partial(const float* partial, float* merged) const {
  const cpu::ChunkSum added = *reinterpret_cast<const cpu::ChunkSum*>(partial);
  if (added.total == 0) return;
  cpu::ChunkSum& all = header_of(merged);
  float keep = 1;
  float factor = 1;
  if (all.total == 0) {
    all.maximum = added.maximum;
  } else if (added.maximum > all.maximum) {
    keep = std::exp(std::exchange(all.maximum, added.maximum) - added.maximum);
  } else {
    factor = std::exp(added.maximum - all.maximum);
  }
  all.total = all.total * keep + added.total * factor;
  cpu::blend(merged + kPartialHeader, keep, partial + kPartialHeader, added.scale * factor,
             layout_.width);
}

void CachedAttention::write_results(const QueryGroup& group, const Space& space) const {
  for (std::int64_t lane = 0; lane < group.queries.count * group_; ++lane) {
    float* const merged = space.merged + lane * partial_stride_;
    float* const sums = merged + kPartialHeader;
    const float total = header_of(merged).total;
    cpu::blend(sums, total == 0 ? 0 : 1 / total, sums, 0, layout_.width);
    cpu::smooth_and_rotate({cpu::float_rows(sums), {}, {}, true}, layout_.depth, space.row);
    const std::int64_t head = group.head * group_ + lane % group_;
    std::memcpy(group.y.row(lane / group_).column(head * layout_.depth).data, space.row,
                static_cast<std::size_t>(4 * layout_.depth));
  }
}

void CachedAttention::run(const QueryGroup& group, std::byte* scratch) const {
  Arena arena(scratch);
  const Space space = allocate_space(arena);
  read_queries(group, space);
  start_merging(group, space);
  pass_chunks(
      group, space, chunks_of(group),
      [&](std::int64_t /*lane*/, std::int64_t /*chunk*/) { return space.partials; },
      [&](Range tile) {
        for (std::int64_t row = 0; row < tile.count; ++row) {
          merge_partial(space.partials + row * partial_stride_,
                        space.merged + (tile.first + row) * partial_stride_);
        }
      });
  write_results(group, space);
}

void CachedAttention::sum(const QueryGroup& group, std::int64_t part, std::int64_t parts,
                          std::byte* partials, std::byte* scratch) const {
  const Range all = chunks_of(group);
  const std::int64_t first = all.count * part / parts;
  const Range own{all.first + first, all.count * (part + 1) / parts - first};
  if (own.count == 0) return;
  const auto partials_of = [&](std::int64_t lane, std::int64_t chunk) {
    return reinterpret_cast<float*>(partials) +
           ((chunk - all.first) * lanes_ + lane) * partial_stride_;
  };
  for (std::int64_t index = 0; index < own.count * lanes_; ++index) {
    header_of(partials_of(index, own.first)) = {};
  }
  Arena arena(scratch);
  const Space space = allocate_space(arena);
  read_queries(group, space);
  pass_chunks(group, space, own, partials_of, [](Range /*tile*/) {});
}

void CachedAttention::merge(const QueryGroup& group, const std::byte* partials,
                            std::byte* scratch) const {
  Arena arena(scratch);
  const Space space = allocate_space(arena);
  start_merging(group, space);
  for (std::int64_t chunk = 0; chunk < chunks_of(group).count; ++chunk) {
    for (std::int64_t lane = 0; lane < group.queries.count * group_; ++lane) {
      merge_partial(
          reinterpret_cast<const float*>(partials) + (chunk * lanes_ + lane) * partial_stride_,
          space.merged + lane * partial_stride_);
    }
  }
  write_results(group, space);
}

}  // namespace onepass
