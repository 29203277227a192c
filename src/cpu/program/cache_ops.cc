// The ops that write a cache, and attention over one.

#include <algorithm>
#include <utility>

#include "cpu/cache/cached_attention.h"
#include "cpu/linear/projection.h"
#include "cpu/program/graph.h"
#include "schema/attention.h"

namespace onepass::program {
namespace {

/// Nanoseconds on one core: for a multiplication, and for a byte that comes from memory.
constexpr double kPerCachedProduct = 0.015;
constexpr double kPerCachedByte = 0.08;
/// More lanes repay fetching the keys, and fewer share out more evenly.
constexpr std::int64_t kMostCachedLanes = 64;
constexpr std::int64_t kFewCachedLanes = 16;
constexpr std::int64_t kPiecesPerMember = 4;

/// How a step uses a cache.
struct CacheUse {
  std::string step;
  int cache;
  std::int64_t heads;
  std::int64_t depth;
  bool is_written;

  /// The positions that the call's queries attend to.
  Range keys(const Batch& batch) const {
    const std::int64_t past = batch.past(cache);
    const KeyValueCache& own = batch.cache(cache);
    const std::int64_t first = is_written ? own.first_needed(past) : own.first();
    return {first, past - first + (is_written ? batch.tokens() : 0)};
  }

  void check(const Batch& batch) const {
    const KeyValueCache& own = batch.cache(cache);
    if (own.heads() != heads || own.layout().depth != depth) {
      Checker(step).bad_value("the cache belongs to another model: it has ", own.heads(),
                              " heads of size ", own.layout().depth, ", and the layer has ", heads,
                              " of size ", depth);
    }
    if (own.sequences() != batch.sequences()) {
      Checker(step).bad_value("the cache belongs to another batch: it has ", own.sequences(),
                              " sequences, got ", batch.sequences());
    }
    if (keys(batch).first < own.first()) {
      Checker(step).bad_value("the cache has let go of tokens that its window needs");
    }
    if (batch.last_position() >= batch.tokens()) {
      Checker(step).bad_value("positions must be below the padded length ", batch.tokens(),
                              ", got ", batch.last_position());
    }
  }

  /// Without a number of heads, any will do.
  void check_terms(const Batch& batch, Argument terms, std::int64_t query_heads) const {
    if (!terms.tensor) return;
    const bool is_flags = terms.name == "mask" && terms.tensor.dtype == DType::kBool;
    const TensorType type{is_flags ? DType::kFloat32 : terms.tensor.dtype, terms.tensor.shape};
    Checker(step).broadcasts({terms.name, type},
                             {batch.sequences(), query_heads, batch.tokens(), keys(batch).count});
  }
};

const ConstTensor& operand_or_none(const Batch& batch, std::optional<int> index) {
  static const ConstTensor none;
  return index ? batch.operand(*index) : none;
}

/// Writes the keys or the values. The one for the keys makes room for both.
class CacheWriteOp final : public TileOp {
 public:
  CacheWriteOp(const Columns& x, CacheUse use, bool is_value, std::optional<int> mask)
      : TileOp({.inputs = {x},
                .width = x.width,
                .unit = use.depth,
                .per_element = 2 * kPerStagedElement}),
        use_(std::move(use)),
        is_value_(is_value),
        mask_(mask) {}

  bool writes(int cache) const { return use_.cache == cache; }

  void check(const Batch& batch) const override {
    if (is_value_) return;
    use_.check(batch);
    const ConstTensor& mask = operand_or_none(batch, mask_);
    use_.check_terms(batch, {"mask", mask}, std::max<std::int64_t>(four_axes(mask.shape)[1], 1));
  }

  void prepare(const Batch& batch) const override {
    if (is_value_) return;
    std::vector<KeyValueCache::Arrival> arrivals;
    arrivals.reserve(static_cast<std::size_t>(batch.sequences()));
    for (std::int64_t sequence = 0; sequence < batch.sequences(); ++sequence) {
      arrivals.push_back(arrival_of(batch, sequence));
    }
    batch.cache(use_.cache).extend(batch.tokens(), arrivals);
  }

  std::int64_t scratch_bytes(std::int64_t /*rows*/) const override {
    return KeyValueCache::scratch_bytes(use_.depth);
  }

  void run(const Tile& tile) const override {
    const Batch& batch = tile.batch;
    const KeyValueCache& cache = batch.cache(use_.cache);
    batch.for_each_sequence(tile.rows, [&](std::int64_t sequence, Range rows) {
      const std::int64_t start = batch.start(sequence);
      for (auto column = tile.columns.first; column < tile.columns.end(); column += use_.depth) {
        for (std::int64_t row = rows.first; row < rows.end(); ++row) {
          const std::int64_t position =
              batch.past(use_.cache) + place_of(batch.in.positions, start, row - start);
          const cpu::Operand x = tile.in[0].row(row - tile.rows.first).column(column);
          cache.write({sequence, position, column / use_.depth, is_value_},
                      reinterpret_cast<const float*>(x.data), tile.scratch);
        }
      }
    });
  }

 private:
  KeyValueCache::Arrival arrival_of(const Batch& batch, std::int64_t sequence) const {
    const Range rows = batch.rows_of({sequence, 1});
    std::vector<Range> runs;
    for (std::int64_t token = 0; token < rows.count; ++token) {
      const std::int64_t place = place_of(batch.in.positions, rows.first, token);
      if (!runs.empty() && place < runs.back().end()) {
        Checker(use_.step).bad_value("positions must rise within a sequence, got ", place,
                                     " after ", runs.back().end() - 1);
      }
      if (runs.empty() || place > runs.back().end()) runs.push_back({place, 0});
      ++runs.back().count;
    }
    if (runs.empty()) return {};
    // A token that does not see itself is padding.
    const ConstTensor& mask = operand_or_none(batch, mask_);
    const std::int64_t earlier = use_.keys(batch).count - batch.tokens();
    const Terms terms(mask);
    std::int64_t real = runs[0].first;
    for (float term = 0; mask && real < batch.tokens(); ++real) {
      terms.read(terms.row(sequence, 0, real), Places(Range{earlier + real, 1}), &term);
      if (!(term <= cpu::kHidingTerm)) break;
    }
    return {runs, real};
  }

  CacheUse use_;
  bool is_value_;
  std::optional<int> mask_;
};

class CachedAttentionOp final : public SequenceOp {
 public:
  CachedAttentionOp(const Traits& own, const CacheRead& step, CacheUse use)
      : SequenceOp(own), step_(step), use_(std::move(use)) {}

  void check(const Batch& batch) const override {
    use_.check(batch);
    use_.check_terms(batch, {"mask", operand_or_none(batch, step_.mask)}, step_.num_heads);
    use_.check_terms(batch, {"bias", operand_or_none(batch, step_.bias)}, step_.num_heads);
  }

  /// Checks that no query sees a key that was left out.
  void prepare(const Batch& batch) const override {
    const CachedAttention attention(inputs(batch), 1);
    const int heads = Terms(operand_or_none(batch, step_.mask)).has_heads() ? step_.num_heads : 1;
    for (std::int64_t sequence = 0; sequence < batch.sequences(); ++sequence) {
      const Range rows = batch.rows_of({sequence, 1});
      for (const Range& gap : batch.cache(use_.cache).sequence(sequence).gaps) {
        for (std::int64_t lane = 0; lane < rows.count * heads; ++lane) {
          const std::int64_t place = place_of(batch.in.positions, rows.first, lane / heads);
          const Range keys = common_part(gap, attention.reach(place));
          const cpu::Sight seen = attention.sight(sequence, lane % heads, place, keys);
          if (seen.count == 0) continue;
          Checker(use_.step).bad_value(
              "the mask shows token ", seen.first, " of sequence ", sequence,
              ", which the cache left out as padding. Pass the mask that hid it, or quantize with "
              "skip_padding=False.");
        }
      }
    }
  }

  double work(const Batch& batch, std::int64_t sequence) const override {
    const auto lanes = static_cast<double>(batch.rows_of({sequence, 1}).count * step_.num_heads);
    return static_cast<double>(2 * use_.depth * use_.keys(batch).count) *
           (kPerCachedProduct * lanes + kPerCachedByte * static_cast<double>(use_.heads));
  }

  Scratch scratch_bytes(const Batch& batch, Range sequences, int members) const override {
    const Cut cut = cut_of(batch, sequences, members);
    const CachedAttention attention(inputs(batch), cut.height);
    return {cut.parts == 1 ? 0 : cut.groups * attention.partial_bytes(), attention.scratch_bytes()};
  }

  void run(const Tile& tile, Range sequences, const Team& team) const override {
    const Batch& batch = tile.batch;
    const Cut cut = cut_of(batch, sequences, team.members);
    const CachedAttention attention(inputs(batch), cut.height);
    // Beams follow each other, and so find the keys that they share in the processor's cache. In a
    // prompt the last queries have the most keys, so they come first.
    const auto group_at = [&](std::int64_t index) {
      const std::int64_t sequence = sequences.first + index / cut.blocks % sequences.count;
      const Range rows = batch.rows_of({sequence, 1});
      const Range queries = common_part(
          {(cut.blocks - 1 - index % cut.blocks) * cut.height, cut.height}, {0, rows.count});
      const std::int64_t row =
          queries.count == 0 ? 0 : rows.first + queries.first - tile.rows.first;
      return QueryGroup{sequence,
                        rows.first,
                        queries,
                        index / cut.blocks / sequences.count,
                        tile.in[0].row(row),
                        tile.out[0].row(row)};
    };
    if (cut.parts == 1) {
      return team.share(cut.groups, [&](int member, std::int64_t index) {
        const QueryGroup group = group_at(index);
        if (group.queries.count > 0) attention.run(group, team.scratch_of(member));
      });
    }
    team.share(cut.groups * cut.parts, [&](int member, std::int64_t piece) {
      const std::int64_t index = piece / cut.parts;
      attention.sum(group_at(index), piece % cut.parts, cut.parts,
                    tile.scratch + index * attention.partial_bytes(), team.scratch_of(member));
    });
    team.share(cut.groups, [&](int member, std::int64_t index) {
      attention.merge(group_at(index), tile.scratch + index * attention.partial_bytes(),
                      team.scratch_of(member));
    });
  }

 private:
  struct Cut {
    std::int64_t height;  ///< queries in a group
    std::int64_t blocks;  ///< groups in each head of a sequence
    std::int64_t groups;
    std::int64_t parts;  ///< of each group's keys
  };

  CachedInputs inputs(const Batch& batch) const {
    return {batch.cache(use_.cache),
            {step_.num_heads, step_.num_kv_heads, step_.scale, step_.causal, step_.softcap},
            use_.keys(batch),
            batch.tokens(),
            operand_or_none(batch, step_.mask),
            operand_or_none(batch, step_.bias),
            batch.in.positions};
  }

  Cut cut_of(const Batch& batch, Range sequences, int members) const {
    const std::int64_t group = step_.num_heads / use_.heads;
    const std::int64_t heads = sequences.count * use_.heads;
    const std::int64_t wanted = members == 1 ? 1 : kPiecesPerMember * members;
    const std::int64_t longest = batch.longest();
    const std::int64_t lanes =
        std::clamp(longest * group * heads / wanted, kFewCachedLanes, kMostCachedLanes);
    const std::int64_t height = std::clamp<std::int64_t>(lanes / group, 1, longest);
    const std::int64_t blocks = ceil_div(longest, height);
    const std::int64_t chunks = ceil_div(use_.keys(batch).count, cpu::kChunkKeys);
    const bool splits = blocks == 1 && heads < wanted && chunks > 1;
    return {height, blocks, heads * blocks,
            splits ? std::min(chunks, ceil_div(2 * wanted, heads)) : 1};
  }

  CacheRead step_;
  CacheUse use_;
};

bool is_written(Builder& builder, int cache) {
  return std::ranges::any_of(builder.ops(), [&](const auto& op) {
    const auto* const write = dynamic_cast<const CacheWriteOp*>(op.get());
    return write != nullptr && write->writes(cache);
  });
}

}  // namespace

void lower(Builder& builder, const CacheWrite& step) {
  const Columns k = builder.read("k", step.k);
  const Columns v = builder.read("v", step.v, k.width);
  if (step.num_heads < 1 || k.width % step.num_heads != 0) {
    builder.check().bad_value("num_heads must divide the ", k.width, " columns of k, got ",
                              step.num_heads);
  }
  if (!builder.cache(step.cache)) {
    builder.check().bad_value("a cache is written once, before any step reads it");
  }
  if (step.mask) builder.operand("mask", *step.mask);
  const CacheUse use{builder.step(), step.cache, step.num_heads, k.width / step.num_heads, true};
  builder.emit<CacheWriteOp>(k, use, false, step.mask);
  builder.emit<CacheWriteOp>(v, use, true, step.mask);
}

void lower(Builder& builder, const CacheRead& given) {
  CacheRead step = given;
  if (step.num_kv_heads == 0) step.num_kv_heads = step.num_heads;
  const Columns q = builder.read("q", step.q);
  const TensorType unknown{DType::kFloat32, {1, 1, kUnknown}};
  try {
    check_attention({TensorType{DType::kFloat32, {1, 1, q.width}}, unknown, unknown},
                    {step.num_heads, step.num_kv_heads, step.scale, step.causal, step.softcap});
  } catch (const Error& error) {
    fail(error.kind(), builder.step(), ": ", error.what());
  }
  builder.cache(step.cache);
  if (step.mask) builder.operand("mask", *step.mask);
  if (step.bias) builder.operand("bias", *step.bias);
  const Columns y = builder.value(q.width);
  builder.emit<CachedAttentionOp>(
      Op::Traits{
          .kind = Op::Kind::kAttention, .inputs = {q}, .outputs = {{y.value, 0}}, .width = q.width},
      step,
      CacheUse{builder.step(), step.cache, step.num_kv_heads, q.width / step.num_heads,
               is_written(builder, step.cache)});
  builder.yield(y);
}

}  // namespace onepass::program
