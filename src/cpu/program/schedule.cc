#include "cpu/program/schedule.h"

#include <algorithm>
#include <limits>

#include "cpu/linear/projection.h"
#include "cpu/rows/row_plan.h"
#include "runtime/cpu_info.h"
#include "runtime/parallel.h"

namespace onepass::program {
namespace {

/// A run has about so many tokens for each member. That repays reading the weights, and keeps the
/// values between the segments in the caches.
constexpr std::int64_t kTokensPerMember = 256;
/// Tasks take their own sequences if the last of them then ends at most this much late.
constexpr double kMostLateness = 0.03;
/// A norm finds the statistics of a vector of rows at once.
constexpr std::int64_t kMostTileRows = 16;
/// A team shares a block of up to so many times BlockRows::shared.
constexpr std::int64_t kMostSharedBlocks = 8;
/// Fetching the weights of a tile costs as much as multiplying so many rows by them.
constexpr double kRowsPerFetch = 4;
/// Claiming and opening a tile costs as much as so many of its results.
constexpr double kResultsPerClaim = 50;
/// The product's kernel keeps so many columns in its registers, and takes longer for fewer.
constexpr std::int64_t kFullStrip = 4 * cpu::kPanel;
constexpr double kNarrowSlowdown = 1.6;

/// What the sequences of a batch cost on one core.
class Costs {
 public:
  Costs(const Layout& layout, const Batch& batch) : layout_(layout), batch_(batch) {
    const auto rows = static_cast<double>(batch.rows());
    for (const Segment& segment : layout.segments) {
      for (const Stage& stage : segment.stages) per_row_ += stage.per_row;
      if (segment.weights == 0 || rows == 0) continue;
      per_row_ += product_time(rows, static_cast<double>(segment.weights), DType::kInt8) / rows;
    }
  }

  double of(std::int64_t sequence) const {
    double work = per_row_ * static_cast<double>(batch_.rows_of({sequence, 1}).count);
    for (const Segment& segment : layout_.segments) {
      if (segment.attends()) work += segment.attention().work(batch_, sequence);
    }
    return work;
  }

  double of(Range sequences) const {
    if (!batch_.in.lengths) return static_cast<double>(sequences.count) * of(sequences.first);
    double work = 0;
    for (auto index = sequences.first; index < sequences.end(); ++index) work += of(index);
    return work;
  }

  /// Cuts the batch into at most so many runs of about equal work.
  std::vector<Range> cut(std::int64_t count, double total) const {
    count = std::min(count, batch_.sequences());
    if (count == 1) return {{0, batch_.sequences()}};
    std::vector<Range> runs;
    double done = 0;
    std::int64_t next = 0;
    for (std::int64_t index = 1; index <= count; ++index) {
      const double goal = total * static_cast<double>(index) / static_cast<double>(count);
      const std::int64_t first = next;
      for (; next < batch_.sequences(); ++next) {
        const double work = of(next);
        if (index < count && done + work / 2 > goal) break;
        done += work;
      }
      if (batch_.start(next) > batch_.start(first)) runs.push_back({first, next - first});
    }
    return runs;
  }

  /// When the last task ends, if each takes the next run as soon as it is free.
  double span(const std::vector<Range>& runs, int tasks) const {
    std::vector<double> ends(static_cast<std::size_t>(tasks));
    for (const Range& run : runs) *std::ranges::min_element(ends) += of(run);
    return std::ranges::max(ends);
  }

 private:
  const Layout& layout_;
  const Batch& batch_;
  double per_row_ = 0;
};

/// Whether each task can stream all the weights for rows of its own.
bool suits_own_rows(const Segment& segment, std::int64_t rows, int tasks) {
  return rows >= tasks * kLeastOwnRows && segment.weights <= cached_bytes(tasks);
}

}  // namespace

std::int64_t Strips::tiles_in(const Stage& stage) const {
  std::int64_t strips = 0;
  for (const Chain& chain : stage.chains) strips += count_in(chain);
  return strips * rows.count();
}

Schedule::Schedule(const Layout& layout, const Batch& batch, const Context& context)
    : tile_rows_(std::clamp<std::int64_t>(
          cache_sizes().l1 / (2 * std::max(layout.bytes_at(Level::kTile), kCacheLine)), 1,
          kMostTileRows)),
      strip_rows_(std::min(block_rows().shared, batch.rows())) {
  const std::int64_t rows = batch.rows();
  tile_rows_ = std::min(tile_rows_, rows);
  if (rows == 0) return;
  const Costs costs(layout, batch);
  const double total = costs.of(Range{0, batch.sequences()});
  const int tasks = task_count(context, total);
  const bool attends = std::ranges::any_of(layout.segments, &Segment::attends);
  const std::int64_t rounds = attends ? ceil_div(rows, tasks * kTokensPerMember) : 1;
  if (attends && tasks > 1 && batch.sequences() >= tasks &&
      std::ranges::all_of(layout.segments,
                          [&](const Segment& each) { return suits_own_rows(each, rows, tasks); })) {
    runs_ = costs.cut(rounds * tasks, total);
    teams_ = {.chains = std::ssize(runs_), .count = tasks};
    if (costs.span(runs_, tasks) <= (1 + kMostLateness) * total / tasks) return;
  }
  runs_ = costs.cut(rounds, total);
  teams_ = {.slices = tasks};
}

Blocks Schedule::blocks_of(const Segment& segment, Range rows) const {
  const BlockRows heights = block_rows();
  const int members = teams_.slices;
  if (suits_own_rows(segment, rows.count, members)) {
    return {{rows, round_up(ceil_div(rows.count, heights.own), members), heights.tile}, true};
  }
  const std::int64_t height = heights.shared * std::min<std::int64_t>(members, kMostSharedBlocks);
  return {{rows, ceil_div(rows.count, height), heights.tile}, false};
}

Parts Schedule::tiles_of(Range rows, int members) const {
  return {rows, round_up(ceil_div(rows.count, tile_rows_), members)};
}

Strips Schedule::strips_of(const Stage& stage, Range rows, int members) const {
  const std::int64_t step = block_rows().tile;
  const std::int64_t fewest = ceil_div(rows.count, strip_rows_);
  // Fewer rows leave room in the cache for more columns.
  Strips best{{rows, fewest, step}, kStripColumns * ceil_div(block_rows().own, 2 * rows.count)};
  if (members == 1) return best;
  double soonest = std::numeric_limits<double>::max();
  for (const std::int64_t columns : {kStripColumns, kFullStrip, cpu::kPanel}) {
    for (std::int64_t parts = fewest; parts <= ceil_div(rows.count, step); ++parts) {
      const Strips strips{{rows, parts, step}, columns};
      const std::int64_t tiles = strips.tiles_in(stage);
      std::int64_t width = 0;
      for (const Chain& chain : stage.chains) width = std::max(width, strips.width_in(chain));
      const double area = (static_cast<double>(strips.rows.tallest()) + kRowsPerFetch) *
                          static_cast<double>(width) * (width < kFullStrip ? kNarrowSlowdown : 1);
      // Members are never quite in step, so they wait for about half a tile at the end.
      const double end =
          (static_cast<double>(ceil_div(tiles, members)) + 0.5) * (area + kResultsPerClaim);
      if (end < soonest) {
        soonest = end;
        best = strips;
      }
      if (tiles >= 4 * members) break;
    }
  }
  return best;
}

}  // namespace onepass::program
