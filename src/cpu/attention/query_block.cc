#include "cpu/attention/query_block.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "cpu/attention/int16_kernels.h"
#include "cpu/attention/softmax_kernels.h"
#include "cpu/attention/transpose_kernels.h"
#include "cpu/simd/convert.h"

namespace onepass {
namespace {

/// Keys at a time. The blocks start at a sequence's first kept key, whatever else the call holds.
constexpr std::int64_t kKeyBlock = 72;
/// The softmax keeps a sum for each of so many keys in turn. So hidden keys change no bit if they
/// are left off a block's end, or off its start in such groups.
constexpr std::int64_t kKeyGroup = 4;
constexpr std::int64_t kFewKeys = 32;
/// Half strips pay where the ends of a strip's spans move by more than this part of its keys.
constexpr std::int64_t kSlideShare = 3;
constexpr std::int64_t kCapacity = Blocking::kMostLanes;
static_assert(kCapacity % cpu::kLongestChunk == 0, "whole strips");
static_assert(kKeyBlock <= cpu::kMostInt16Keys);

}  // namespace

QueryBlocks::QueryBlocks(const AttentionInputs& in, const Tensor& y, const AttentionShape& shape,
                         const AttentionOptions& options, const MaskIndex& mask,
                         const RoundedKeys& rounded)
    : in_(in),
      shape_(shape),
      mask_(mask),
      rounded_(rounded),
      bias_(in.bias),
      q_(in.q, shape.depth),
      k_(in.k, shape.depth),
      v_(in.v, shape.value_depth),
      y_(y, shape.value_depth),
      scale_(static_cast<float>(
          options.scale.value_or(1 / std::sqrt(static_cast<double>(shape.depth))))),
      softcap_(options.softcap),
      causal_(options.causal),
      depth_(round_up(shape.depth, 4)),
      value_depth_(round_up(shape.value_depth, 4)) {}

QueryBlocks::Space QueryBlocks::allocate_space(Arena& arena) const {
  const std::int64_t tile = kKeyBlock * widths_.strip;
  return {.rows = arena.take<float>(kCapacity * std::max(depth_, value_depth_)),
          .queries = arena.take<float>(kCapacity * depth_),
          .sums = arena.take<float>(kCapacity * value_depth_),
          .lane_rows = arena.take<std::byte*>(kCapacity),
          .maxima = arena.take<float>(kCapacity),
          .totals = arena.take<float>(kCapacity),
          .lanes = arena.take<Lane>(kCapacity),
          .reaches = arena.take<Reach>(2 * kCapacity / widths_.strip),
          .keys = arena.take<float>(kKeyBlock * depth_),
          .values = arena.take<float>(kKeyBlock * value_depth_),
          .scores = arena.take<float>(tile),
          .keep = arena.take<float>(widths_.strip),
          .firsts = arena.take<float>(widths_.strip),
          .ends = arena.take<float>(widths_.strip),
          .places = arena.take<std::int64_t>(kKeyBlock),
          .term_rows = arena.take<float>(in_.bias || in_.mask ? tile : 0),
          .bias = arena.take<float>(in_.bias ? tile : 0),
          .mask = arena.take<float>(in_.mask ? tile : 0),
          .query_pairs = arena.take<float>(rounded_.is_on() ? kCapacity * depth_ / 2 : 0),
          .query_scales = arena.take<float>(kCapacity),
          .weight_scales = arena.take<float>(widths_.strip)};
}

std::int64_t QueryBlocks::scratch_bytes() const {
  Arena counter;
  allocate_space(counter);
  return counter.used();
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
  const Pass sighted{block, space, false, in_.mask ? mask_.kept(block).tokens : nullptr,
                     rounded_.holds(block)};
  const bool has_blind = find_spans(sighted);
  pass_keys(sighted);
  write_results(sighted);
  if (!has_blind) return;
  const Pass blind{block, space, true, nullptr};
  find_spans(blind);
  pass_keys(blind);
  write_results(blind);
}

void QueryBlocks::read_queries(const QueryBlock& block, const Space& space) const {
  std::byte** row = space.lane_rows;
  for (std::int64_t head = 0; head < block.heads; ++head) {
    cpu::Operand rows{q_.address(block, block.first, block.head + head), q_.token_stride, 0,
                      DType::kFloat32, false};
    if (!q_.is_direct) {
      float* const staged = space.rows + head * block.count * depth_;
      q_.at(block, block.first, block.head + head)
          .read({block.count, shape_.depth}, q_.token_stride, staged, depth_);
      rows = cpu::float_rows(staged, depth_);
    }
    for (std::int64_t query = 0; query < block.count; ++query) *row++ = rows.row(query).data;
  }
  // The last query fills its vector.
  const std::int64_t lanes = round_up(block.count * block.heads, widths_.vector);
  std::fill(row, space.lane_rows + lanes, row[-1]);
  for (std::int64_t lane = 0; lane < lanes; lane += widths_.strip) {
    cpu::gather_columns(space.lane_rows + lane, scale_,
                        {space.queries + lane * depth_, widths_.strip, depth_,
                         std::min(widths_.strip, lanes - lane)});
  }
}

bool QueryBlocks::find_spans(const Pass& pass) const {
  const QueryBlock block = pass.block;  // A copy, which no store can change.
  const auto end_of = [&](std::int64_t query) {
    return causal_ ? std::max<std::int64_t>(query + 1 + block.keys - block.queries, 0) : block.keys;
  };
  Lane* lane = pass.space.lanes;
  if (!in_.mask) {
    for (std::int64_t head = 0; head < block.heads; ++head) {
      for (std::int64_t query = 0; query < block.count; ++query) {
        *lane++ = {{0, end_of(block.first + query)}, false};
      }
    }
    return false;
  }
  const std::int64_t* const before = mask_.kept(block).before;
  const std::int64_t step = mask_.terms().has_queries() ? 1 : 0;
  bool has_blind = false;
  for (std::int64_t head = block.head; head < block.head + block.heads; ++head) {
    const cpu::Sight* const sights = &mask_.sight(block, head, block.first);
    for (std::int64_t query = 0; query < block.count; ++query, ++lane) {
      const cpu::Sight sight = sights[query * step];
      const std::int64_t end = end_of(block.first + query);
      const bool sees = sight.count > 0 && sight.first < end;
      const bool is_blind = !sees && sight.has_finite;
      has_blind = has_blind || is_blind;
      if (pass.is_blind ? !is_blind : !sees) {
        *lane = {{0, 0}, false};
      } else if (pass.is_blind) {
        *lane = {{0, end}, true};
      } else {
        const std::int64_t first = before[sight.first];
        *lane = {{first, before[std::min(sight.end, end)]},
                 sight.adds || sight.count != before[sight.end] - first};
      }
    }
  }
  return has_blind;
}

QueryBlocks::Span QueryBlocks::find_reaches(Pass& pass) const {
  const std::int64_t count = pass.block.count * pass.block.heads;
  const Lane* const lanes = pass.space.lanes;
  // Where the spans slide, half strips pass fewer hidden keys, in a product that is a little
  // slower.
  const Span early = lanes[0].span;
  const Span late = lanes[std::min(count, widths_.strip) - 1].span;
  const std::int64_t slide = late.first - early.first + late.end - early.end;
  const bool halves = widths_.strip >= 4 * widths_.vector && count > widths_.strip / 2 &&
                      kSlideShare * slide > late.end - early.first;
  pass.width = halves ? widths_.strip / 2 : widths_.strip;
  Span seen{pass.block.keys, 0};
  for (std::int64_t first = 0, strip = 0; first < count; first += pass.width, ++strip) {
    Reach reach{{pass.block.keys, 0}, lanes[first].span, false, false};
    for (std::int64_t lane = first; lane < std::min(count, first + pass.width); ++lane) {
      const Span span = lanes[lane].span;
      reach.all = {std::max(reach.all.first, span.first), std::min(reach.all.end, span.end)};
      if (span.end == 0) continue;
      reach.any = {std::min(reach.any.first, span.first), std::max(reach.any.end, span.end)};
      reach.needs_mask = reach.needs_mask || lanes[lane].needs_mask;
    }
    reach.any.first -= reach.any.first % kKeyGroup;
    pass.space.reaches[strip] = reach;
    seen = {std::min(seen.first, reach.any.first), std::max(seen.end, reach.any.end)};
  }
  return seen;
}

void QueryBlocks::pass_keys(Pass pass) const {
  const Space& space = pass.space;
  const std::int64_t lanes = pass.block.count * pass.block.heads;
  std::fill_n(space.maxima, round_up(lanes, widths_.vector), std::numeric_limits<float>::lowest());
  std::fill_n(space.totals, round_up(lanes, widths_.vector), 0.0F);
  for (std::int64_t lane = 0; pass.in_int16 && lane < lanes; lane += widths_.strip) {
    cpu::round_queries({space.queries + lane * depth_, widths_.strip, depth_,
                        std::min(widths_.strip, lanes - lane)},
                       space.query_pairs + lane * depth_ / 2, space.query_scales + lane);
  }
  const Span seen = find_reaches(pass);
  for (std::int64_t key = seen.first; key < seen.end;) {
    const Span block{key, std::min(seen.end, (key / kKeyBlock + 1) * kKeyBlock)};
    const auto [k, v] = stage_keys(pass, block);
    Reach* reach = space.reaches;
    for (std::int64_t lane = 0; lane < lanes; lane += pass.width, ++reach) {
      const std::int64_t first = std::max(block.first, reach->any.first);
      const std::int64_t keys = std::min(block.end, reach->any.end) - first;
      if (keys <= 0) continue;
      attend(pass,
             {lane, std::min(pass.width, lanes - lane), first, keys, k.from(first - key),
              v.from(first - key)},
             *reach);
    }
    key = block.end;
  }
  const Reach* reach = space.reaches;
  for (std::int64_t lane = 0; lane < lanes; lane += pass.width, ++reach) {
    float* const sums = space.sums + column_of(lane, value_depth_);
    for (std::int64_t row = 0; !reach->has_sums && row < value_depth_; ++row) {
      std::fill_n(sums + row * widths_.strip, pass.width, 0.0F);
    }
  }
}

std::array<KeyRows, 2> QueryBlocks::stage_keys(const Pass& pass, Span keys) const {
  if (pass.in_int16) {
    return {rounded_.keys(pass.block).from(keys.first),
            rounded_.values(pass.block).from(keys.first)};
  }
  // The product crosses the values' rows many times, and many that lie far apart share cache sets.
  const bool stays_cached =
      keys.end - keys.first <= kFewKeys || v_.token_stride == 4 * value_depth_;
  return {read_keys(pass, k_, keys, true, pass.space.keys),
          read_keys(pass, v_, keys, stays_cached, pass.space.values)};
}

KeyRows QueryBlocks::read_keys(const Pass& pass, const Heads& heads, Span keys, bool in_place,
                               float* staged) const {
  const QueryBlock& block = pass.block;
  const std::int64_t head = block.head / (shape_.heads / shape_.kv_heads);
  const auto token = [&](std::int64_t key) { return pass.kept != nullptr ? pass.kept[key] : key; };
  const auto is_run_from = [&](std::int64_t key) {
    return token(keys.end - 1) - token(key) < keys.end - key;
  };
  if (in_place && heads.is_direct && is_run_from(keys.first)) {
    return {reinterpret_cast<const float*>(heads.address(block, token(keys.first), head)),
            heads.token_stride / 4};
  }
  const std::int64_t stride = round_up(heads.depth, 4);
  for (std::int64_t key = keys.first; key < keys.end;) {
    // The longest run of neighbouring tokens.
    std::int64_t count = is_run_from(key) ? keys.end - key : 1;
    while (key + count < keys.end && token(key + count) - token(key) == count) ++count;
    heads.at(block, token(key), head)
        .read({count, heads.depth}, heads.token_stride, staged + (key - keys.first) * stride,
              stride);
    key += count;
  }
  return {staged, stride};
}

void QueryBlocks::read_terms(const Pass& pass, const Terms& terms, const Strip& strip) const {
  const QueryBlock& block = pass.block;
  for (std::int64_t done = 0; done < strip.keys; ++done) {
    const std::int64_t key = strip.key + done;
    pass.space.places[done] =
        place_of(in_.positions, block.start, pass.kept != nullptr ? pass.kept[key] : key);
  }
  const Places keys(pass.space.places, strip.keys);
  for (std::int64_t done = 0; done < strip.lanes; ++done) {
    const std::int64_t lane = strip.lane + done;
    const std::int64_t place =
        place_of(in_.positions, block.start, block.first + lane % block.count);
    terms.read(terms.row(block.sequence, block.head + lane / block.count, place), keys,
               pass.space.term_rows + done * kKeyBlock);
  }
}

void QueryBlocks::attend(const Pass& pass, const Strip& strip, Reach& reach) const {
  const Space& space = pass.space;
  const std::int64_t stride = widths_.strip;
  const cpu::Extent terms{strip.lanes, strip.keys};
  if (reach.needs_mask) {
    read_terms(pass, mask_.terms(), strip);
    if (!pass.is_blind && !cpu::shows_any(space.term_rows, kKeyBlock, terms)) return;
    cpu::transpose(space.term_rows, kKeyBlock, terms, space.mask, stride);
  }
  const cpu::Columns scores{space.scores, stride, strip.keys, strip.lanes};
  if (pass.in_int16) {
    cpu::multiply_pairs({strip.keys, strip.lanes, depth_ / 2, strip.k.data, strip.k.stride, 1,
                         space.query_pairs + column_of(strip.lane, depth_ / 2), stride,
                         space.scores, stride, nullptr, space.query_scales + strip.lane,
                         strip.k.scales});
  } else {
    cpu::multiply_floats({strip.keys, strip.lanes, shape_.depth, strip.k.data, strip.k.stride, 1,
                          space.queries + column_of(strip.lane, depth_), stride, space.scores,
                          stride});
  }
  if (softcap_ > 0) cpu::cap_scores(scores, softcap_);
  if (in_.bias) {
    read_terms(pass, bias_, strip);
    cpu::transpose(space.term_rows, kKeyBlock, terms, space.bias, stride);
    cpu::add_scores(scores, space.bias);
  }
  if (reach.needs_mask) (pass.is_blind ? cpu::add_scores : cpu::add_mask)(scores, space.mask);
  if (reach.all.first > strip.key || reach.all.end < strip.key + strip.keys) {
    for (std::int64_t lane = 0; lane < round_up(strip.lanes, widths_.vector); ++lane) {
      const Span span = space.lanes[strip.lane + std::min(lane, strip.lanes - 1)].span;
      space.firsts[lane] = static_cast<float>(span.first - strip.key);
      space.ends[lane] = static_cast<float>(span.end - strip.key);
    }
    cpu::hide_scores(scores, space.firsts, space.ends);
  }
  const cpu::Softmax softmax{space.maxima + strip.lane, space.totals + strip.lane, space.keep};
  cpu::SmallProduct sums{shape_.value_depth,
                         strip.lanes,
                         strip.keys,
                         strip.v.data,
                         1,
                         strip.v.stride,
                         space.scores,
                         stride,
                         space.sums + column_of(strip.lane, value_depth_),
                         stride,
                         reach.has_sums ? space.keep : nullptr,
                         space.weight_scales};
  if (pass.in_int16) {
    cpu::softmax_step_in_int16(scores, softmax, strip.v.scales, space.weight_scales);
    sums.depth = ceil_div(strip.keys, 2);
    cpu::multiply_pairs(sums);
  } else {
    cpu::softmax_step(scores, softmax);
    cpu::multiply_floats(sums);
  }
  reach.has_sums = true;
}

void QueryBlocks::write_results(const Pass& pass) const {
  const QueryBlock& block = pass.block;
  const Space& space = pass.space;
  const std::int64_t lanes = block.count * block.heads;
  const cpu::Operand staged = cpu::float_rows(space.rows, value_depth_);
  const bool is_direct = y_.is_direct && !pass.is_blind;
  for (std::int64_t head = 0, lane = 0; head < block.heads; ++head) {
    const cpu::Operand own{y_.address(block, block.first, block.head + head), y_.token_stride, 0,
                           DType::kFloat32, false};
    const cpu::Operand rows = is_direct ? own : staged.row(lane);
    for (std::int64_t query = 0; query < block.count; ++query)
      space.lane_rows[lane++] = rows.row(query).data;
  }
  std::fill(space.lane_rows + lanes, space.lane_rows + round_up(lanes, 4), staged.row(lanes).data);
  for (std::int64_t lane = 0; lane < lanes; lane += widths_.strip) {
    cpu::scatter_columns({space.sums + lane * value_depth_, widths_.strip, value_depth_,
                          std::min(widths_.strip, lanes - lane)},
                         space.totals + lane, space.lane_rows + lane);
  }
  if (pass.is_blind) {
    for (std::int64_t lane = 0; lane < lanes; ++lane) {
      if (space.lanes[lane].span.end == 0) continue;
      y_.at(block, block.first + lane % block.count, block.head + lane / block.count)
          .write(shape_.value_depth, space.rows + lane * value_depth_);
    }
    return;
  }
  for (std::int64_t head = 0; !is_direct && head < block.heads; ++head) {
    y_.at(block, block.first, block.head + head)
        .write({block.count, shape_.value_depth}, y_.token_stride,
               space.rows + head * block.count * value_depth_, value_depth_);
  }
}

}  // namespace onepass
