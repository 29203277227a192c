// The statistics of a channels-last sample with few pixels, where the work on each group would
// outweigh that on its elements. All stays in float32, a vector of groups at a time.

#include "cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/group_norm/last_small_kernel.cc"
#include <hwy/foreach_target.h>

#include <algorithm>

#include "cpu/group_norm/group_terms-inl.h"
#include "cpu/rows/tile_sums-inl.h"
#include "cpu/simd/specialize-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {
namespace {

HWY_INLINE void store_entries(Whole at, Floats all, float* table) {
  store_table(all, table + at.index);
}
HWY_INLINE void store_entries(Short at, Floats all, float* table) {
  hn::StoreU(part<0>(all), F32(), table + at.index);
}

/// Adds up the entries of each group's channels.
HWY_NOINLINE void total_groups(const float* table, Extent groups, RowTotals<Sum>& totals) {
  sweep_tile(groups, kChunksPerBlock, [&](std::int64_t group, auto positions) ONEPASS_LAMBDA {
    Floats sum = splat(-0.0F);
    sweep(positions, [&](auto at) ONEPASS_LAMBDA {
      sum = add(sum, inside(at, load_table(table + group * groups.columns + at.index)));
    });
    totals.add(group, positions, joined(positions, sum));
  });
  totals.reduce(groups.rows);
}

template <class Format>
HWY_NOINLINE void sum_groups(const SmallSample& shared, TileSums& tile) {
  const SmallSample sample = shared;  // A copy, which no store can change.
  const Extent groups = sample.groups;
  const std::int64_t pixels = sample.pixels;
  const auto sweep_channels = [&](const auto& body) ONEPASS_LAMBDA {
    sweep_tile({1, groups.rows * groups.columns}, [&](std::int64_t /*row*/, auto positions)
                                                      ONEPASS_LAMBDA { sweep(positions, body); });
  };

  // A group's pivot is its mean over up to eight evenly spaced pixels.
  const std::int64_t spacing = ceil_div(pixels, 8);
  sweep_channels([&](auto at) ONEPASS_LAMBDA {
    Floats sum = splat(0);
    for (std::int64_t pixel = 0; pixel < pixels; pixel += spacing) {
      sum = add(sum, load<Format>(at, sample.x.row(pixel)));
    }
    store_entries(at, sum, sample.weight);
  });
  total_groups(sample.weight, groups, tile.pivots);
  divide_pivots({groups.rows, ceil_div(pixels, spacing) * groups.columns}, tile.pivots);

  const Repeats repeats(groups.columns);
  for (bool again = false;; again = true) {
    sweep_channels([&](auto at) ONEPASS_LAMBDA {
      const Floats pivots = repeats.chunk_of(tile.pivots.totals(), at.index);
      Floats sums = splat(-0.0F);
      Floats squares = splat(0);
      for (std::int64_t first = 0; first < pixels; first += kChunksPerBlock) {
        Floats sum = splat(-0.0F);
        Floats square = splat(0);
        for (auto pixel = first; pixel < std::min(pixels, first + kChunksPerBlock); ++pixel) {
          const Floats d = sub(load<Format>(at, sample.x.row(pixel)), pivots);
          sum = add(sum, d);
          square = mul_add(d, d, square);
        }
        sums = add(sums, sum);
        squares = add(squares, square);
      }
      store_entries(at, sums, sample.weight);
      store_entries(at, squares, sample.offset);
    });
    total_groups(sample.weight, groups, tile.sums);
    total_groups(sample.offset, groups, tile.squares);
    if (again || !move_far_pivots({groups.rows, pixels * groups.columns}, tile)) return;
  }
}

bool fold_sample(const SmallSample& sample, double epsilon, RowStates states) {
  const Extent groups = sample.groups;
  TileSums tile;
  with_format(sample.x.dtype,
              [&]<class Format>(Format) ONEPASS_LAMBDA { sum_groups<Format>(sample, tile); });
  for (std::int64_t first = 0; first < groups.rows; first += lanes()) {
    const auto ordinary =
        finalize_rows(tile, true, epsilon, sample.pixels * groups.columns, first, states);
    if (!all_rows(ordinary, first, groups.rows)) return false;
  }
  if (groups_that_fold(states, groups.rows) < groups.rows ||
      !factors_fold(sample.gamma, groups.rows * groups.columns)) {
    return false;
  }
  fold_channels(states, groups, sample.gamma, sample.beta, sample.weight, sample.offset);
  return true;
}

}  // namespace
}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onepass::cpu {

bool fold_sample(const SmallSample& sample, double epsilon, RowStates states) {
  return ONEPASS_DISPATCH(fold_sample)(sample, epsilon, states);
}

}  // namespace onepass::cpu
#endif
