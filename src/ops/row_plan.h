#pragma once

#include <cstdint>

#include "onepass/context.h"
#include "ops/row_grid.h"

namespace onepass {

/// Rows are reduced in slices of this many columns, merged in order, under every strategy. That is
/// why a row's bits do not depend on the plan.
inline constexpr std::int64_t kSliceColumns = 16384;

inline constexpr std::int64_t kMaxTileRows = 64;

/// What planning needs to know of an operator.
struct RowCost {
  double per_element;  ///< rough nanoseconds on one core
  bool reduces;        ///< a row is measured before it is written
};

struct RowPlan {
  Strategy strategy;
  int tasks;
  cpu::Extent tile;
  std::int64_t slices;           ///< tiles across a row
  std::int64_t tiles_per_piece;  ///< the unit that tasks claim, except under slice_d
  std::int64_t batch;            ///< rows that slice_d works on at once
  bool streams;                  ///< outputs bypass the cache
};

/// How much input these threads can expect to find in the caches when they return to it.
std::int64_t cached_bytes(int threads);

/// Whether a call is so large that its outputs should bypass the cache.
bool should_stream(const RowGrid& grid);

/// Chooses a tiling from the shape, the cache sizes and the thread count.
RowPlan plan_rows(const RowGrid& grid, RowCost cost, const Context& context);

}  // namespace onepass
