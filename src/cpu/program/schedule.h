#pragma once

// How one call is cut into pieces. A call is some runs of whole sequences. A run passes through a
// segment in blocks of rows, and a block through a stage in tiles. No cut changes a result's bits.

#include <cstdint>
#include <vector>

#include "cpu/program/layout.h"
#include "runtime/team.h"

namespace onepass::program {

/// Rows, in parts that are as even as multiples of a step allow.
class Parts {
 public:
  /// There are fewer parts than `wanted` only if the steps run out.
  Parts(Range rows, std::int64_t wanted, std::int64_t step = 1)
      : rows_(rows),
        step_(step),
        steps_(ceil_div(rows.count, step)),
        count_(std::min(wanted, steps_)) {}

  std::int64_t count() const { return count_; }
  std::int64_t tallest() const {
    return count_ == 0 ? 0 : std::min(rows_.count, ceil_div(steps_, count_) * step_);
  }
  Range operator[](std::int64_t index) const {
    const std::int64_t first = start(index);
    return {rows_.first + first, start(index + 1) - first};
  }

 private:
  std::int64_t start(std::int64_t index) const {
    return std::min(rows_.count,
                    (steps_ / count_ * index + steps_ % count_ * index / count_) * step_);
  }

  Range rows_;
  std::int64_t step_;
  std::int64_t steps_;
  std::int64_t count_;
};

struct Blocks {
  Parts rows;
  /// Whether a member takes a block through the segment alone. Otherwise all share each stage.
  bool are_own;
};

/// The tiles of a product stage.
struct Strips {
  Parts rows;
  std::int64_t columns;

  std::int64_t width_in(const Chain& chain) const { return round_up(columns, chain.unit); }
  std::int64_t count_in(const Chain& chain) const {
    return ceil_div(chain.width(), width_in(chain));
  }
  std::int64_t tiles_in(const Stage& stage) const;
};

class Schedule {
 public:
  Schedule(const Layout& layout, const Batch& batch, const Context& context);

  /// Either teams of one that each take a run at a time, or one team for all runs.
  const Teams& teams() const { return teams_; }
  /// Ranges of sequences, each with some rows.
  const std::vector<Range>& runs() const { return runs_; }
  /// The most rows in a tile of row ops, and in one of a product.
  std::int64_t tile_rows() const { return tile_rows_; }
  std::int64_t strip_rows() const { return strip_rows_; }

  Blocks blocks_of(const Segment& segment, Range rows) const;
  /// For a block that so many members share.
  Parts tiles_of(Range rows, int members) const;
  Strips strips_of(const Stage& stage, Range rows, int members) const;

 private:
  Teams teams_;
  std::vector<Range> runs_;
  std::int64_t tile_rows_;
  std::int64_t strip_rows_;
};

}  // namespace onepass::program
