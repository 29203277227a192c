#pragma once

#include <cstdint>

#include "cpu/rows/row_grid.h"
#include "onepass/context.h"

namespace onepass {

/// What planning needs to know of an operator.
struct RowCost {
  double per_element;  ///< rough nanoseconds on one core
  bool reduces;        ///< a row is measured before it is written
  /// Whether it writes some rows of a tile while it measures others. Its tiles may then exceed
  /// kMaxTileRows, so it must keep row states of its own.
  bool overlaps = false;
};

struct RowPlan {
  Strategy strategy;
  int tasks;
  cpu::Extent tile;
  std::int64_t slices;           ///< tiles across a row
  std::int64_t tiles_per_piece;  ///< the unit that tasks claim, except under slice_d
  std::int64_t batch;            ///< rows that slice_d works on at once
  bool streams;                  ///< outputs bypass the cache
  bool prefetches;               ///< a tile fetches the next one's inputs
};

/// How much input these threads can expect to find in the caches when they return to it.
std::int64_t cached_bytes(int threads);

/// Whether a call is so large that its outputs should bypass the cache.
bool should_stream(const RowGrid& grid);

/// Chooses a tiling from the shape, the cache sizes and the thread count.
RowPlan plan_rows(const RowGrid& grid, RowCost cost, const Context& context);

}  // namespace onepass
