#include "cpu/rows/row_plan.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "cpu/rows/row_kernels.h"
#include "runtime/cpu_info.h"
#include "runtime/parallel.h"

namespace onepass {
namespace {

using cpu::kMaxTileRows;
using cpu::kSliceColumns;

/// Nanoseconds that a row costs beyond its elements.
constexpr double kPerRow = 6;
/// Nanoseconds in a piece: long enough to hide claiming it, short enough to share out evenly.
constexpr double kPerPiece = 40000;
/// Elements in a tile that goes through scratch. Transposed rows want several rows at once.
constexpr std::int64_t kCopiedTile = 32768;
/// Nanoseconds that one core takes to move a byte to or from memory.
constexpr double kPerByte = 0.025;

}  // namespace

std::int64_t cached_bytes(int threads) {
  return std::max(threads * cache_sizes().l2, cache_sizes().l3 / 4);
}

bool should_stream(const RowGrid& grid) {
  // From half of the shared cache on, little of an output would still be there for its reader.
  return grid.rows() * grid.columns() * (grid.input_bytes() + grid.output_bytes()) >=
         cache_sizes().l3 / 2;
}

RowPlan plan_rows(const RowGrid& grid, RowCost cost, const Context& context) {
  const CacheSizes& cache = cache_sizes();
  const std::int64_t rows = std::max<std::int64_t>(grid.rows(), 1);
  const std::int64_t columns = std::max<std::int64_t>(grid.columns(), 1);
  const std::int64_t row_bytes = columns * std::max<std::int64_t>(grid.input_bytes(), 1);
  const double per_row = kPerRow + static_cast<double>(round_up(columns, 16)) *
                                       (cost.per_element + (grid.copies() ? 1 : 0));
  const int threads = task_count(context, per_row * static_cast<double>(rows));

  RowPlan plan{};
  plan.tile.columns = std::min(columns, kSliceColumns);
  if (!cost.reduces && rows < threads) {
    plan.tile.columns = std::min(plan.tile.columns, round_up(ceil_div(columns, threads), 256));
  }
  plan.slices = ceil_div(columns, plan.tile.columns);
  plan.streams = should_stream(grid);
  plan.prefetches = rows * row_bytes > threads * cache.l2;

  // With many rows, each thread may use the shared cache for one row and the next, prefetched.
  const std::int64_t room =
      std::max(cache.l2, rows < 4 * threads ? 0 : cached_bytes(threads) / threads / 2);
  if (plan.slices > 1 && (rows < threads || row_bytes >= room)) {
    plan.strategy = Strategy::kSliceD;
    plan.tile.rows = 1;
    // As many rows as stay in the caches from the first pass to the last.
    const std::int64_t cached =
        std::clamp<std::int64_t>(cached_bytes(threads) / row_bytes, 1, kMaxTileRows);
    plan.batch = cost.reduces ? std::min(rows, cached) : rows;
    plan.tasks = static_cast<int>(std::min<std::int64_t>(threads, plan.batch * plan.slices));
    return plan;
  }

  // A tile's inputs fill the first-level cache. Smaller tiles lose more to their set-up than they
  // gain from staying there.
  const std::int64_t fitting = plan.slices > 1 ? 1
                               : grid.copies() ? kCopiedTile / columns
                                               : cache.l1 / row_bytes;
  plan.strategy = fitting > 1 ? Strategy::kNormal : Strategy::kSingleRow;
  const std::int64_t share = ceil_div(rows, threads);
  // But stores pause while a tile is measured. Where memory is the limit, shorter pauses gain more.
  const auto moved = static_cast<double>(grid.input_bytes() + grid.output_bytes());
  const bool waits =
      cost.reduces && plan.streams && !grid.copies() && cost.per_element < kPerByte * moved;
  std::int64_t best = std::min(waits ? ceil_div(fitting, 4) : fitting, kMaxTileRows);
  // Such a kernel keeps its own states, and overlaps all but a tile's first and last rows.
  if (cost.overlaps && !grid.copies() && grid.columns() > 0) {
    best = std::max(kMaxTileRows, static_cast<std::int64_t>(kPerPiece / per_row));
  }
  const std::int64_t most = std::max<std::int64_t>(std::min(best, grid.run()), 1);
  const std::int64_t tiles_per_task = ceil_div(share, most);
  plan.tile.rows = ceil_div(share, tiles_per_task);
  const auto wanted =
      static_cast<std::int64_t>(kPerPiece / (per_row * static_cast<double>(plan.tile.rows)));
  // Equal pieces, and the same number of them for each task.
  plan.tiles_per_piece = ceil_div(tiles_per_task, ceil_div(tiles_per_task, wanted + 1));
  plan.tasks = static_cast<int>(std::min<std::int64_t>(threads, ceil_div(rows, plan.tile.rows)));
  return plan;
}

}  // namespace onepass
