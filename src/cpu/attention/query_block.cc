#include "cpu/attention/query_block.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "cpu/attention/softmax_kernels.h"
#include "cpu/simd/convert.h"

namespace onepass {
namespace {

/// Keys at a time. The blocks start at a sequence's first kept key, whatever else the call holds.
constexpr std::int64_t kKeyBlock = 72;
/// The softmax keeps a sum for each of so many keys in turn. So hidden keys change no bit if they
/// are left off a block's end, or off its start in such groups.
constexpr std::int64_t kKeyGroup = 4;
constexpr std::int64_t kCapacity = Blocking::kMostLanes;
static_assert(kCapacity % cpu::kLongestChunk == 0, "whole strips");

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
                         const AttentionOptions& options, const MaskIndex& mask)
    : in_(in),
      shape_(shape),
      mask_(mask),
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
          .maxima = arena.take<float>(kCapacity),
          .totals = arena.take<float>(kCapacity),
          .spans = arena.take<Span>(kCapacity),
          .reaches = arena.take<Reach>(kCapacity / widths_.strip),
          .keys = arena.take<float>(kKeyBlock * depth_),
          .values = arena.take<float>(kKeyBlock * value_depth_),
          .scores = arena.take<float>(tile),
          .keep = arena.take<float>(widths_.strip),
          .firsts = arena.take<float>(widths_.strip),
          .ends = arena.take<float>(widths_.strip),
          .places = arena.take<std::int64_t>(kKeyBlock),
          .term_rows = arena.take<float>(in_.bias || in_.mask ? tile : 0),
          .bias = arena.take<float>(in_.bias ? tile : 0),
          .mask = arena.take<float>(in_.mask ? tile : 0)};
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
  const Pass sighted{block, space, false, in_.mask ? mask_.kept(block).tokens : nullptr};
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
}

bool QueryBlocks::find_spans(const Pass& pass) const {
  const QueryBlock& block = pass.block;
  const std::int64_t* const before = in_.mask ? mask_.kept(block).before : nullptr;
  bool has_blind = false;
  std::int64_t lane = 0;
  std::int64_t strips = 0;
  for (std::int64_t head = block.head; head < block.head + block.heads; ++head) {
    for (std::int64_t query = block.first; query < block.first + block.count; ++query, ++lane) {
      const std::int64_t end = causal_ ? query + 1 + block.keys - block.queries : block.keys;
      Span span{0, std::max<std::int64_t>(end, 0)};
      bool needs_mask = false;
      if (in_.mask) {
        const cpu::Sight& sight = mask_.sight(block, head, query);
        const bool sees = sight.count > 0 && sight.first < end;
        const bool is_blind = !sees && sight.has_finite;
        has_blind = has_blind || is_blind;
        if (pass.is_blind ? !is_blind : !sees) {
          span = {0, 0};
        } else if (pass.is_blind) {
          needs_mask = true;
        } else {
          span = {before[sight.first], before[std::min(sight.end, end)]};
          needs_mask = sight.adds || sight.count != before[sight.end] - span.first;
        }
      }
      pass.space.spans[lane] = span;
      if (lane == strips * widths_.strip) {
        pass.space.reaches[strips++] = {{block.keys, 0}, span, false, false};
      }
      Reach& reach = pass.space.reaches[strips - 1];
      reach.all = {std::max(reach.all.first, span.first), std::min(reach.all.end, span.end)};
      if (span.end == 0) continue;
      reach.any = {std::min(reach.any.first, span.first / kKeyGroup * kKeyGroup),
                   std::max(reach.any.end, span.end)};
      reach.needs_mask = reach.needs_mask || needs_mask;
    }
  }
  return has_blind;
}

void QueryBlocks::pass_keys(const Pass& pass) const {
  const Space& space = pass.space;
  const std::int64_t lanes = pass.block.count * pass.block.heads;
  const std::int64_t strips = ceil_div(lanes, widths_.strip);
  std::fill_n(space.maxima, round_up(lanes, widths_.vector), std::numeric_limits<float>::lowest());
  std::fill_n(space.totals, round_up(lanes, widths_.vector), 0.0F);
  Span seen{pass.block.keys, 0};
  for (std::int64_t strip = 0; strip < strips; ++strip) {
    const Span any = space.reaches[strip].any;
    seen = {std::min(seen.first, any.first), std::max(seen.end, any.end)};
  }
  for (std::int64_t key = seen.first; key < seen.end;) {
    const Span staged{key, std::min(seen.end, (key / kKeyBlock + 1) * kKeyBlock)};
    read_keys(pass, staged);
    for (std::int64_t strip = 0; strip < strips; ++strip) {
      Reach& reach = space.reaches[strip];
      const std::int64_t first = std::max(staged.first, reach.any.first);
      const std::int64_t keys = std::min(staged.end, reach.any.end) - first;
      const std::int64_t lane = strip * widths_.strip;
      if (keys <= 0) continue;
      attend(pass, {lane, std::min(widths_.strip, lanes - lane), first, keys, first - key}, reach);
    }
    key = staged.end;
  }
  for (std::int64_t strip = 0; strip < strips; ++strip) {
    const std::int64_t size = widths_.strip * value_depth_;
    if (!space.reaches[strip].has_sums) std::fill_n(space.sums + strip * size, size, 0.0F);
  }
}

void QueryBlocks::read_keys(const Pass& pass, Span keys) const {
  const QueryBlock& block = pass.block;
  const std::int64_t head = block.head / (shape_.heads / shape_.kv_heads);
  const auto token = [&](std::int64_t key) { return pass.kept != nullptr ? pass.kept[key] : key; };
  for (std::int64_t key = keys.first; key < keys.end;) {
    // The longest run of neighbouring tokens.
    std::int64_t count = keys.end - key;
    if (token(keys.end - 1) - token(key) >= count) {
      count = 1;
      while (token(key + count) - token(key) == count) ++count;
    }
    const std::int64_t row = key - keys.first;
    k_.at(block, token(key), head)
        .read({count, shape_.depth}, k_.token_stride, pass.space.keys + row * depth_, depth_);
    v_.at(block, token(key), head)
        .read({count, shape_.value_depth}, v_.token_stride, pass.space.values + row * value_depth_,
              value_depth_);
    key += count;
  }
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
  cpu::multiply_floats({strip.keys, strip.lanes, shape_.depth, space.keys + strip.staged * depth_,
                        depth_, 1, space.queries + strip.lane * depth_, stride, space.scores,
                        stride});
  if (softcap_ > 0) cpu::cap_scores(scores, softcap_);
  if (in_.bias) {
    read_terms(pass, bias_, strip);
    cpu::transpose(space.term_rows, kKeyBlock, terms, space.bias, stride);
    cpu::add_scores(scores, space.bias);
  }
  if (reach.needs_mask) (pass.is_blind ? cpu::add_scores : cpu::add_mask)(scores, space.mask);
  if (reach.all.first > strip.key || reach.all.end < strip.key + strip.keys) {
    for (std::int64_t lane = 0; lane < round_up(strip.lanes, widths_.vector); ++lane) {
      const Span span = space.spans[strip.lane + std::min(lane, strip.lanes - 1)];
      space.firsts[lane] = static_cast<float>(span.first - strip.key);
      space.ends[lane] = static_cast<float>(span.end - strip.key);
    }
    cpu::hide_scores(scores, space.firsts, space.ends);
  }
  cpu::softmax_step(scores, {space.maxima + strip.lane, space.totals + strip.lane, space.keep});
  cpu::multiply_floats({shape_.value_depth, strip.lanes, strip.keys,
                        space.values + strip.staged * value_depth_, 1, value_depth_, space.scores,
                        stride, space.sums + strip.lane * value_depth_, stride,
                        reach.has_sums ? space.keep : nullptr});
  reach.has_sums = true;
}

void QueryBlocks::write_results(const Pass& pass) const {
  const QueryBlock& block = pass.block;
  const Space& space = pass.space;
  const std::int64_t lanes = block.count * block.heads;
  for (std::int64_t lane = 0; lane < lanes; lane += widths_.strip) {
    const cpu::Columns sums{space.sums + lane * value_depth_, widths_.strip, shape_.value_depth,
                            std::min(widths_.strip, lanes - lane)};
    cpu::divide_columns(sums, space.totals + lane);
    cpu::transpose(sums.data, sums.stride, {sums.rows, sums.count},
                   space.rows + lane * value_depth_, value_depth_);
  }
  if (pass.is_blind) {
    for (std::int64_t lane = 0; lane < lanes; ++lane) {
      if (space.spans[lane].end == 0) continue;
      y_.at(block, block.first + lane % block.count, block.head + lane / block.count)
          .write(shape_.value_depth, space.rows + lane * value_depth_);
    }
    return;
  }
  for (std::int64_t head = 0; head < block.heads; ++head) {
    y_.at(block, block.first, block.head + head)
        .write({block.count, shape_.value_depth}, y_.token_stride,
               space.rows + head * block.count * value_depth_, value_depth_);
  }
}

}  // namespace onepass
