// From the sums of a tile's rows about their pivots to their normalization, in float32.

#if defined(ONEPASS_CPU_TILE_SUMS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ONEPASS_CPU_TILE_SUMS_INL_H_
#undef ONEPASS_CPU_TILE_SUMS_INL_H_
#else
#define ONEPASS_CPU_TILE_SUMS_INL_H_
#endif

#include <cstdint>

#include "cpu/rows/totals-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {

/// Choosing a pivot costs a row of up to so many chunks a good part of what summing it does.
inline constexpr std::int64_t kChunksWithoutPivot = 8;

/// Of each row: the sums of d and d^2, where d = x - pivot. Uncentered rows have only `squares`.
struct TileSums {
  RowTotals<Sum> pivots;
  RowTotals<Sum> sums;
  RowTotals<Sum> squares;
};

/// Turns the reduced sums of so many columns into their means.
HWY_INLINE void divide_pivots(Extent extent, RowTotals<Sum>& pivots) {
  const Vector share = hn::Set(F32(), 1 / static_cast<float>(extent.columns));
  for (std::int64_t row = 0; row < extent.rows; row += lanes()) {
    pivots.set(row, hn::Mul(pivots.from(row), share));
  }
}

/// Of the vector of rows from `first` on, those whose pivot lies over a standard deviation from
/// their mean.
HWY_INLINE hn::Mask<F32> far_pivots(const TileSums& tile, std::int64_t columns,
                                    std::int64_t first) {
  const Vector sum = tile.sums.from(first);
  const Vector share = hn::Set(F32(), 1 / static_cast<float>(columns));
  const Vector cancelled = hn::Mul(sum, hn::Mul(sum, share));
  return hn::Gt(hn::Add(cancelled, cancelled), tile.squares.from(first));
}

/// Moves such pivots to their means, and says if there were any.
inline HWY_NOINLINE bool move_far_pivots(Extent extent, TileSums& tile) {
  const Vector share = hn::Set(F32(), 1 / static_cast<float>(extent.columns));
  bool moved = false;
  for (std::int64_t row = 0; row < extent.rows; row += lanes()) {
    const Vector distance = hn::Mul(tile.sums.from(row), share);
    const auto far = hn::And(far_pivots(tile, extent.columns, row), rows_from(row, extent.rows));
    if (hn::AllFalse(F32(), far)) continue;
    const Vector pivots = tile.pivots.from(row);
    tile.pivots.set(row, hn::IfThenElse(far, hn::Add(pivots, distance), pivots));
    moved = true;
  }
  return moved;
}

/// norm_state for the vector of rows from `first` on. Returns those that float32 was enough for.
HWY_INLINE hn::Mask<F32> finalize_rows(const TileSums& tile, bool centered, double epsilon,
                                       std::int64_t columns, std::int64_t first, RowStates states) {
  const Vector share = hn::Set(F32(), 1 / static_cast<float>(columns));
  const Vector pivot = centered ? tile.pivots.from(first) : hn::Zero(F32());
  const Vector sum = centered ? tile.sums.from(first) : hn::Zero(F32());
  const Vector squares = tile.squares.from(first);
  const Vector distance = hn::Mul(sum, share);
  const Vector cancelled = hn::Mul(sum, distance);
  const Vector variance = hn::Mul(hn::Sub(squares, cancelled), share);
  const Vector mean = hn::Add(pivot, distance);
  const Vector gain = gains_for(variance, epsilon);
  // Where nothing is left of the mean this is -0, which changes no sum.
  const Vector shift = hn::Mul(hn::Sub(distance, hn::Sub(mean, pivot)), hn::Neg(gain));
  set_norms(states, first, mean, gain, shift);
  set_field(states, RowStates::kScalar, first, mean);
  set_field(states, RowStates::kSecondScalar, first, variance);
  return hn::And(is_ordinary(squares, epsilon),
                 hn::Le(cancelled, hn::Mul(squares, hn::Set(F32(), kMostCancelled))));
}

}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
