#include "cpu/rows/row_operator.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/arithmetic.h"
#include "runtime/float_mode.h"
#include "runtime/launch.h"
#include "runtime/parallel.h"

namespace onepass {
namespace {

using cpu::kMaxTileRows;
using cpu::RowPartial;
using cpu::RowState;
using cpu::RowStates;

constexpr RowState kUnmeasured{cpu::kIdentity, {}, {}, false};

void mark_incomplete(RowStates states, std::int64_t rows) {
  std::fill_n(&states.at(RowStates::kComplete, 0), rows, 0.0F);
}

void merge(RowPartial& total, const RowPartial& slice) {
  if (slice.moments.count > 0) total.moments.merge(slice.moments);
  for (std::size_t branch = 0; branch < total.absmaxes.size(); ++branch) {
    const float absmax = slice.absmaxes[branch];
    if (absmax > total.absmaxes[branch] || std::isnan(absmax)) total.absmaxes[branch] = absmax;
  }
}

/// Carries out one plan.
class RowRunner {
 public:
  RowRunner(const RowOperator& op, const RowGrid& grid, RowCost cost, const RowPlan& plan)
      : op_(op),
        grid_(grid),
        plan_(plan),
        reduces_(cost.reduces),
        task_bytes_(grid.scratch_bytes(plan.tile)) {}

  std::int64_t scratch_bytes() const {
    const std::int64_t partials = reduces_ ? plan_.batch * plan_.slices : 0;
    return plan_.tasks * task_bytes_ + partials * static_cast<std::int64_t>(sizeof(RowPartial));
  }

  void run(const Context& context, std::byte* scratch) const {
    if (plan_.strategy == Strategy::kSliceD) {
      for (std::int64_t row = 0; row < grid_.rows(); row += plan_.batch) {
        run_batch(context, row, std::min(plan_.batch, grid_.rows() - row), scratch);
      }
      return;
    }
    const std::int64_t per_run = ceil_div(grid_.run(), plan_.tile.rows);
    const std::int64_t tiles = grid_.rows() / grid_.run() * per_run;
    parallel_for(context, plan_.tasks, ceil_div(tiles, plan_.tiles_per_piece),
                 [&](int task, std::int64_t piece) {
                   grid_.prefetch();
                   const std::int64_t first = piece * plan_.tiles_per_piece;
                   const std::int64_t count = std::min(plan_.tiles_per_piece, tiles - first);
                   std::int64_t row =
                       first / per_run * grid_.run() + first % per_run * plan_.tile.rows;
                   for (std::int64_t i = 0; i < count; ++i) {
                     row += run_rows(row, scratch + task * task_bytes_);
                   }
                   end_streaming();
                 });
  }

 private:
  void end_streaming() const {
    if (plan_.streams) cpu::fence_streams();
  }

  /// The next slice where threads share rows, else the next rows; only if it is whole, so that
  /// prefetches stay inside the tensors.
  Window after(Window window) const {
    const auto [rows, columns] = window.extent;
    if (plan_.strategy == Strategy::kSliceD) {
      if (window.column + 2 * columns <= grid_.columns()) window.column += columns;
    } else if (grid_.left_in_run(window.row) >= 2 * rows) {
      window.row += rows;
    }
    return window;
  }

  void open(Tile& tile, std::int64_t row, std::int64_t rows, std::int64_t slice,
            std::byte* scratch) const {
    tile.row = row;
    tile.column = slice * plan_.tile.columns;
    tile.extent = {rows, std::min(plan_.tile.columns, grid_.columns() - tile.column)};
    grid_.open(tile, plan_.prefetches ? after(tile) : Window(tile), scratch);
  }

  void write(const Tile& tile, RowStates states) const {
    op_.apply(tile, states);
    grid_.close(tile);
  }

  /// Runs passes until every row is complete. measure(pass, totals) fills in one total a row.
  template <class Measure>
  void reduce(RowStates states, std::int64_t rows, const Measure& measure) const {
    for (std::int64_t row = 0; row < rows; ++row) {
      if (!states.complete(row)) states.set(row, kUnmeasured);
    }
    std::array<RowPartial, kMaxTileRows> totals;
    for (int pass = 0, pending = 1; pending > 0; ++pass) {
      std::fill_n(totals.begin(), rows, RowPartial{});
      measure(pass, totals.data());
      pending = 0;
      for (std::int64_t row = 0; row < rows; ++row) {
        if (states.complete(row)) continue;
        RowState state = states[row];
        op_.finish(pass, totals[static_cast<std::size_t>(row)], state);
        states.set(row, state);
        pending += state.complete ? 0 : 1;
      }
    }
  }

  /// normal and single_row: one thread takes whole rows. Returns how many.
  std::int64_t run_rows(std::int64_t row, std::byte* scratch) const {
    const std::int64_t rows = std::min(plan_.tile.rows, grid_.left_in_run(row));
    const bool sliced = plan_.slices > 1;
    Tile tile;
    RowStates::Storage storage;
    const RowStates states(storage);
    const bool empty = grid_.columns() == 0;
    if (sliced || empty) mark_incomplete(states, rows);
    if (!sliced) open(tile, row, rows, 0, scratch);
    if (reduces_ && (sliced || empty || !op_.finalize(tile, states))) {
      reduce(states, rows, [&](int pass, RowPartial* totals) {
        if (empty) return;
        if (!sliced) return op_.measure(pass, tile, states, totals);
        for (std::int64_t slice = 0; slice < plan_.slices; ++slice) {
          RowPartial partial{};
          open(tile, row, 1, slice, scratch);
          op_.measure(pass, tile, states, &partial);
          merge(totals[0], partial);
        }
      });
    }
    for (std::int64_t slice = 0; slice < plan_.slices; ++slice) {
      if (sliced) open(tile, row, 1, slice, scratch);
      write(tile, states);
    }
    return rows;
  }

  /// slice_d: all threads share the slices of a few rows, pass by pass.
  void run_batch(const Context& context, std::int64_t first, std::int64_t rows,
                 std::byte* scratch) const {
    const auto for_each_slice = [&](const auto& body) {
      parallel_for(context, plan_.tasks, rows * plan_.slices, [&](int task, std::int64_t piece) {
        Tile tile;
        open(tile, first + piece / plan_.slices, 1, piece % plan_.slices,
             scratch + task * task_bytes_);
        body(tile, piece);
        end_streaming();
      });
    };
    RowStates::Storage storage;
    const RowStates states(storage);
    const auto state_of = [&](const Tile& tile) {
      return states.from(reduces_ ? tile.row - first : 0);
    };
    if (reduces_) {
      mark_incomplete(states, rows);
      auto* partials = reinterpret_cast<RowPartial*>(scratch + plan_.tasks * task_bytes_);
      reduce(states, rows, [&](int pass, RowPartial* totals) {
        for_each_slice([&](const Tile& tile, std::int64_t piece) {
          partials[piece] = {};
          op_.measure(pass, tile, state_of(tile), partials + piece);
        });
        for (std::int64_t piece = 0; piece < rows * plan_.slices; ++piece) {
          merge(totals[piece / plan_.slices], partials[piece]);
        }
      });
    }
    for_each_slice([&](const Tile& tile, std::int64_t /*piece*/) { write(tile, state_of(tile)); });
  }

  const RowOperator& op_;
  const RowGrid& grid_;
  const RowPlan& plan_;
  bool reduces_;
  std::int64_t task_bytes_;
};

}  // namespace

void RowOperator::run(const Checker& check, const TensorType& input, const Context& context) {
  const FloatMode mode;
  const RowPlan plan = plan_rows(grid_, cost_, context);
  if (plan.streams) grid_.stream_outputs();
  const RowRunner runner(*this, grid_, cost_, plan);
  launch(check, input, {plan.strategy, plan.tasks, scratch_size(runner.scratch_bytes())}, context,
         [&](std::byte* scratch) {
           if (grid_.has_work()) runner.run(context, scratch);
         });
}

bool RowOperator::finalize(const Tile& tile, RowStates states) const {
  mark_incomplete(states, tile.extent.rows);
  return false;
}

void RowOperator::write_scalars(const Tile& tile, Slot slot, RowStates states, std::size_t index) {
  if (slot == kAbsent || tile.column != 0) return;
  const cpu::Operand to = tile[slot];
  for (std::int64_t row = 0, rows = tile.extent.rows; row < rows; ++row) {
    to.set_scalar(row, states.at(RowStates::kScalar + static_cast<int>(index), row));
  }
}

}  // namespace onepass
