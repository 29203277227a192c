#include "cpu/program/layout.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/arithmetic.h"

namespace onepass::program {
namespace {

/// An op follows a product only if strips of up to so many columns suit both.
constexpr std::int64_t kWidestUnit = 256;

/// When an op runs.
struct Turn {
  std::size_t stage;
  std::size_t chain;
  std::size_t index;
};

struct Use {
  Turn turn;
  Columns columns;
};

struct Value {
  Turn written{};
  std::vector<Use> reads{};
  Place place{};
};

/// The first and the last stage that need a storage.
struct Life {
  std::size_t first;
  std::size_t last;
};

bool share_columns(const Columns& a, const Columns& b) {
  return a.value == b.value && a.start < b.start + b.width && b.start < a.start + a.width;
}

class Planner {
 public:
  explicit Planner(const Graph& graph) : graph_(graph), values_(graph.widths.size()) {}

  Layout plan() && {
    for (const auto& op : graph_.ops) schedule(*op);
    for (std::size_t stage = 0; stage < stages_.size(); ++stage) {
      for (std::size_t chain = 0; chain < stages_[stage].chains.size(); ++chain) {
        std::vector<PlacedOp>& ops = stages_[stage].chains[chain].ops;
        for (std::size_t index = 0; index < ops.size(); ++index) {
          place(ops[index], {stage, chain, index});
        }
      }
    }
    bind_tensors();
    choose_levels();
    for (const Level level : {Level::kTile, Level::kBlock, Level::kRun}) assign_offsets(level);
    for (std::size_t stage = 0; stage < stages_.size(); ++stage) {
      if (segment_of(stage).first == stage) layout_.segments.emplace_back();
      layout_.segments.back().weights += stages_[stage].weights;
      layout_.segments.back().stages.push_back(stages_[stage]);
    }
    return std::move(layout_);
  }

 private:
  Value& value(int number) { return values_[static_cast<std::size_t>(number)]; }
  std::int64_t width(int number) const { return graph_.widths[static_cast<std::size_t>(number)]; }

  /// Puts a row op as early as its inputs allow, and any other op last.
  void schedule(const Op& op) {
    std::optional<std::size_t> ready;  // the stage that writes its last input
    for (const Columns& input : op.traits.inputs) {
      ready = std::max(ready.value_or(0), value(input.value).written.stage);
    }
    const Op::Kind kind = op.traits.kind;
    std::size_t stage = stages_.size();
    if (kind == Op::Kind::kRows) {
      if (ready && follow(op, *ready)) return;
      stage = ready.value_or(0);
      while (stage < stages_.size() && stages_[stage].kind != kind) ++stage;
    } else if (kind == Op::Kind::kProduct && stages_.back().kind == kind && ready < stage - 1) {
      --stage;
    }
    if (stage == stages_.size()) stages_.push_back({kind});
    std::vector<Chain>& chains = stages_[stage].chains;
    if (chains.empty() || kind == Op::Kind::kProduct) chains.push_back({.unit = op.traits.unit});
    append({&op}, stage, chains.size() - 1);
  }

  /// Appends an op to the chain of a product, if that gives its only input from this stage.
  bool follow(const Op& op, std::size_t stage) {
    const auto is_fresh = [&](const Columns& input) {
      return value(input.value).written.stage == stage;
    };
    if (stages_[stage].kind != Op::Kind::kProduct || op.traits.unit == 0 ||
        std::ranges::count_if(op.traits.inputs, is_fresh) != 1) {
      return false;
    }
    const Columns& input = *std::ranges::find_if(op.traits.inputs, is_fresh);
    const Turn& source = value(input.value).written;
    Chain& chain = stages_[stage].chains[source.chain];
    const std::int64_t column = chain.ops[source.index].column + input.start;
    const std::int64_t unit = std::lcm(chain.unit, op.traits.unit);
    // A norm of whole rows is better off with the quantizer after it.
    const bool is_whole = op.traits.unit == chain.width() && op.traits.unit > 1;
    if (column % op.traits.unit != 0 || unit > kWidestUnit || is_whole) return false;
    chain.unit = unit;
    append({&op, column}, stage, source.chain);
    return true;
  }

  void append(const PlacedOp& placed, std::size_t stage, std::size_t chain) {
    const Op::Traits& traits = placed.op->traits;
    std::vector<PlacedOp>& ops = stages_[stage].chains[chain].ops;
    const Turn turn{stage, chain, ops.size()};
    ops.push_back(placed);
    stages_[stage].per_row += traits.per_element * static_cast<double>(traits.width);
    stages_[stage].weights += traits.weights;
    for (const Columns& input : traits.inputs) value(input.value).reads.push_back({turn, input});
    for (const Op::Output& output : traits.outputs) value(output.value).written = turn;
  }

  bool is_returned(const Columns& columns) const {
    return std::ranges::any_of(
        graph_.results, [&](const Result& result) { return share_columns(result.x, columns); });
  }

  /// Whether the op that has this turn is the last to need these columns, and reads them once.
  bool may_overwrite(const Columns& columns, const Turn& turn) {
    if (std::cmp_less(columns.value, graph_.inputs) || is_returned(columns)) return false;
    const Value& old = value(columns.value);
    // The tiles of products run in any order, and only a chain's own values keep to one tile.
    const bool in_order =
        stages_[turn.stage].kind != Op::Kind::kProduct || old.written.stage == turn.stage;
    return std::ranges::count_if(old.reads, [&](const Use& use) {
             const bool is_over =
                 use.turn.stage < turn.stage ||
                 (use.turn.stage == turn.stage && in_order && use.turn.index < turn.index);
             return !is_over && share_columns(use.columns, columns);
           }) == 1;
  }

  void place(PlacedOp& placed, const Turn& turn) {
    const Op::Traits& traits = placed.op->traits;
    for (std::size_t index = 0; index < traits.inputs.size(); ++index) {
      placed.in[index] = value(traits.inputs[index].value).place;
      placed.in[index].column += traits.inputs[index].start;
    }
    for (std::size_t index = 0; index < traits.outputs.size(); ++index) {
      const auto& [number, replaces, is_optional] = traits.outputs[index];
      Value& own = value(number);
      if (is_optional && own.reads.empty()) continue;
      std::size_t last = turn.stage;
      for (const Use& use : own.reads) last = std::max(last, use.turn.stage);
      const std::int64_t stride = odd_lines(4 * width(number));
      const bool returned = is_returned({number, 0, width(number)});
      const bool is_brief = stages_[last].kind == Op::Kind::kRows && last == turn.stage;
      const Place old = replaces ? placed.in[*replaces] : Place();
      // A brief value is better off in a tile, and a result in its own tensor.
      if (old.storage && (returned ? widths_[*old.storage] == width(number) : !is_brief) &&
          may_overwrite(traits.inputs[replaces.value_or(0)], turn)) {
        own.place = old;
        lives_[*old.storage].last = std::max(lives_[*old.storage].last, last);
      } else {
        own.place = {layout_.storages.size()};
        layout_.storages.push_back({.stride = stride});
        lives_.push_back({turn.stage, last});
        widths_.push_back(width(number));
      }
      placed.out[index] = own.place;
    }
  }

  void bind_tensors() {
    for (std::size_t index = 0; index < graph_.inputs; ++index) {
      layout_.storages[values_[index].place.storage.value_or(0)].input = index;
    }
    for (std::size_t index = 0; index < graph_.results.size(); ++index) {
      const Columns& x = graph_.results[index].x;
      const std::size_t number = value(x.value).place.storage.value_or(0);
      Storage& storage = layout_.storages[number];
      if (x.width == widths_[number] && !storage.input && !storage.result) storage.result = index;
    }
  }

  Life segment_of(std::size_t stage) const {
    const auto is_open = [&](std::size_t index) {
      return stages_[index].kind != Op::Kind::kAttention;
    };
    Life segment{stage, stage};
    if (!is_open(stage)) return segment;
    while (segment.first > 0 && is_open(segment.first - 1)) --segment.first;
    while (segment.last + 1 < stages_.size() && is_open(segment.last + 1)) ++segment.last;
    return segment;
  }

  void choose_levels() {
    for (std::size_t index = 0; index < lives_.size(); ++index) {
      Life& life = lives_[index];
      const Op::Kind kind = stages_[life.first].kind;
      const Life home = segment_of(life.first);
      if (life.last > home.last || kind == Op::Kind::kAttention) {
        layout_.storages[index].level = Level::kRun;
        // Blocks pass through a segment each in its own time.
        life = {home.first, segment_of(life.last).last};
      } else if (life.last > life.first || kind == Op::Kind::kProduct) {
        layout_.storages[index].level = Level::kBlock;
      }
    }
  }

  /// Gives each storage the first gap among those that live at the same time.
  void assign_offsets(Level level) {
    std::vector<Storage>& all = layout_.storages;
    std::vector<std::size_t> living;  // by offset
    std::int64_t& total = layout_.row_bytes[static_cast<std::size_t>(level)];
    for (std::size_t index = 0; index < all.size(); ++index) {
      Storage& own = all[index];
      if (own.level != level) continue;
      std::erase_if(living,
                    [&](std::size_t other) { return lives_[other].last < lives_[index].first; });
      auto next = living.begin();
      for (; next != living.end() && all[*next].offset < own.offset + own.stride; ++next) {
        own.offset = all[*next].offset + all[*next].stride;
      }
      living.insert(next, index);
      total = std::max(total, own.offset + own.stride);
    }
  }

  const Graph& graph_;
  std::vector<Value> values_;
  std::vector<Stage> stages_;
  Layout layout_;
  // For each storage, in the order of their first stages:
  std::vector<Life> lives_;
  std::vector<std::int64_t> widths_;
};

}  // namespace

Layout lay_out(const Graph& graph) { return Planner(graph).plan(); }

}  // namespace onepass::program
