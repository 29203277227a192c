// Moments of rows, by Welford's method in blocked form. A slice of a row is summed in float32 about
// a pivot near its mean, and slices are merged in float64.

#include "cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/rows/statistics.cc"
#include <hwy/foreach_target.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "cpu/rows/row_terms-inl.h"
#include "cpu/rows/tile_sums-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {
namespace {

constexpr Options kCentered = kFirstFreeOption;

/// A row's pivot is the mean of its first chunk.
template <class Specialization>
HWY_INLINE void choose_pivots(Specialization spec, const SumOperands& x, Extent extent,
                              RowTotals<Sum>& pivots) {
  const Extent head{extent.rows, std::min(extent.columns, chunk())};

  sweep_tile(head, [&](std::int64_t row, auto positions) ONEPASS_LAMBDA {
    const RowSum<Specialization, Phase::kMeasure> source(spec, x, extent, row);
    sweep(positions, [&](auto at) ONEPASS_LAMBDA {
      pivots.add(row, positions, joined(positions, inside(at, source(at))));
    });
  });
  pivots.reduce(extent.rows);
  divide_pivots(head, pivots);
}

template <class Specialization>
HWY_NOINLINE void sum_rows(Specialization spec, const SumOperands& operands, Extent extent,
                           TileSums& tile) {
  const SumOperands x = operands;  // A copy, which no store can change.
  // Hidden from the compiler, so that the subtraction stays on the multiply-add units, which the
  // widening and the sums leave half idle.
  const volatile float hidden_one = 1;
  const float one = hidden_one;
  const bool centered = spec.has(kCentered);
  // Narrow rows start from a pivot of 0, which is near enough for most, and may move it once more.
  const bool narrow = extent.columns <= kChunksWithoutPivot * chunk();
  for (std::int64_t row = 0; centered && narrow && row < extent.rows; row += lanes()) {
    tile.pivots.set(row, hn::Zero(F32()));
  }
  if (centered && !narrow) choose_pivots(spec, x, extent, tile.pivots);
  for (int moves = narrow ? 2 : 1;; --moves) {
    sweep_tile(extent, kChunksPerBlock, [&](std::int64_t row, auto positions) ONEPASS_LAMBDA {
      const RowSum<Specialization, Phase::kMeasure> source(spec, x, extent, row);
      const float pivot = centered ? tile.pivots[row] : 0;
      Floats sum = splat(-0.0F);
      Floats squares = splat(0);
      sweep(positions, [&](auto at) ONEPASS_LAMBDA {
        const Floats values = source(at);
        source.keep(at, values);
        const Floats d = centered ? inside(at, mul_sub(values, one, pivot)) : values;
        sum = add(sum, d);
        squares = mul_add(d, d, squares);
      });
      if (centered) tile.sums.add(row, positions, joined(positions, sum));
      tile.squares.add(row, positions, joined(positions, squares));
    });
    tile.squares.reduce(extent.rows);
    if (!centered) return;
    tile.sums.reduce(extent.rows);
    if (moves == 0 || !move_far_pivots(extent, tile)) return;
  }
}

void sum_tile(const SumOperands& x, bool centered, Extent extent, TileSums& tile) {
  specialize<Variant<0>, Variant<kCentered>, Variant<kAdd, kSum | kBias>,
             Variant<kAdd | kCentered, kSum | kBias>, Variant<kRowBias | kCentered>>(
      options_of(x, Phase::kMeasure) | option_if(centered, kCentered),
      {x.x1.dtype, x.x2.dtype, x.sum.dtype}, {x.bias.dtype},
      [&](auto spec) ONEPASS_LAMBDA { sum_rows(spec, x, extent, tile); });
}

using AnyRow = RowSum<Specialization<AnyOptions, Mixed, Mixed>, Phase::kMeasure>;

HWY_NOINLINE Moments careful_block(const AnyRow& source, std::int64_t first, std::int64_t last,
                                   bool centered) {
  Ints absmaxes = ints(0);
  sweep(first, last,
        [&](auto at) ONEPASS_LAMBDA { absmaxes = raise_absmax(absmaxes, inside(at, source(at))); });
  const double absmax = absmax_of(absmaxes);
  const auto count = static_cast<double>(last - first);
  if (absmax == 0) return {count, 0, 0};
  if (!std::isfinite(absmax)) {
    constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
    return centered ? Moments{count, kNaN, kNaN} : Moments{count, 0, absmax};
  }
  const int exponent = std::clamp(std::ilogb(absmax), -126, 126);
  const float scale = std::ldexp(1.0F, -exponent);
  BlockSums sums{.count = count, .scale = scale, .pivot = 0, .sum = 0, .squares = 0};
  // The first round finds the mean roughly, the second to the last bit; the third sums about it.
  for (int round = 0; round < (centered ? 3 : 1); ++round) {
    const float pivot = sums.scaled_mean();
    Floats sum = splat(0);
    Floats squares = splat(0);
    sweep(first, last, [&](auto at) ONEPASS_LAMBDA {
      const Floats d = inside(at, mul_sub(source(at), scale, pivot));
      sum = add(sum, d);
      squares = mul_add(d, d, squares);
    });
    sums = {count, scale, pivot, centered ? sum_of(sum) : 0, sum_of(squares)};
  }
  const Moments scaled = sums.moments();
  return {count, std::ldexp(scaled.mean, exponent), std::ldexp(scaled.squares, 2 * exponent)};
}

Moments careful_row(const SumOperands& x, bool centered, Extent extent, std::int64_t row) {
  const AnyRow source({options_of(x, Phase::kMeasure)}, x, extent, row);
  Moments total{};
  for (std::int64_t first = 0; first < extent.columns; first += kChunksPerBlock * chunk()) {
    const std::int64_t last = std::min(extent.columns, first + kChunksPerBlock * chunk());
    total.merge(careful_block(source, first, last, centered));
  }
  return total;
}

void measure_moments(const SumOperands& x, bool centered, Extent extent, RowPartial* partials) {
  TileSums tile;
  sum_tile(x, centered, extent, tile);
  for (std::int64_t row = 0; row < extent.rows; ++row) {
    const BlockSums sums{static_cast<double>(extent.columns), 1, centered ? tile.pivots[row] : 0,
                         centered ? tile.sums[row] : 0, tile.squares[row]};
    partials[row].moments = sums.in_range() && sums.near_mean()
                                ? sums.moments()
                                : careful_row(x, centered, extent, row);
  }
}

/// Extreme rows take the careful way.
void finalize_norms(const SumOperands& x, bool centered, double epsilon, Extent extent,
                    RowStates states) {
  TileSums tile;
  sum_tile(x, centered, extent, tile);
  for (std::int64_t first = 0; first < extent.rows; first += lanes()) {
    const auto ordinary = finalize_rows(tile, centered, epsilon, extent.columns, first, states);
    if (HWY_LIKELY(all_rows(ordinary, first, extent.rows))) continue;
    set_complete(states, first, ordinary);
    for (std::int64_t row = first; row < std::min(first + lanes(), extent.rows); ++row) {
      if (states.complete(row)) continue;
      states.set(row, norm_state(careful_row(x, centered, extent, row), epsilon));
    }
  }
}

}  // namespace
}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onepass::cpu {

void measure_moments(const SumOperands& x, bool centered, Extent extent, RowPartial* partials) {
  ONEPASS_DISPATCH(measure_moments)(x, centered, extent, partials);
}

void finalize_norms(const SumOperands& x, bool centered, double epsilon, Extent extent,
                    RowStates states) {
  ONEPASS_DISPATCH(finalize_norms)(x, centered, epsilon, extent, states);
}

Moments careful_moments(const SumOperands& x, bool centered, Extent extent, std::int64_t row) {
  return ONEPASS_DISPATCH(careful_row)(x, centered, extent, row);
}

}  // namespace onepass::cpu
#endif
