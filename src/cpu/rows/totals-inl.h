// Reductions over all rows of a tile at once. Adding up the lanes of one row takes a chain of
// shuffles; reducing the rows together takes one shuffle and one addition a row.

#if defined(ONEPASS_CPU_TOTALS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ONEPASS_CPU_TOTALS_INL_H_
#undef ONEPASS_CPU_TOTALS_INL_H_
#else
#define ONEPASS_CPU_TOTALS_INL_H_
#endif

#include <algorithm>
#include <array>
#include <cstdint>

#include "base/arithmetic.h"
#include "cpu/rows/row_kernels.h"
#include "cpu/simd/sweep-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {

/// A float32 accumulator takes at most this many terms. A slice has at most as many blocks.
inline constexpr std::int64_t kChunksPerBlock = 32;

// Not ==, on which GCC 12 crashes for SVE.
HWY_INLINE bool start_row(Wholes positions) { return positions.first <= 0; }
HWY_INLINE bool start_row(Short position) { return position.index <= 0; }

struct Sum {
  static HWY_INLINE Vector combine(Vector a, Vector b) { return hn::Add(a, b); }
};

/// The largest magnitude. Compared as integers, NaN beats everything.
struct Absmax {
  static HWY_INLINE Vector combine(Vector a, Vector b) {
    return from_bits(hn::Max(bits_of(a), bits_of(b)));
  }
};

/// A vector for each row while a tile is swept, and a float for each once it is reduced. Every row
/// is combined in the same order, so its bits do not depend on its place.
template <class Kind>
class RowTotals {
 public:
  /// Takes in what a row's positions came to. Its first positions start it afresh.
  template <class Positions>
  HWY_INLINE void add(std::int64_t row, Positions positions, Vector more) {
    if (!start_row(positions)) more = Kind::combine(hn::Load(F32(), of(row)), more);
    hn::Store(more, F32(), of(row));
  }

  HWY_NOINLINE void reduce(std::int64_t rows) {
    const auto pairs = [](Vector a, Vector b) ONEPASS_LAMBDA {
      return Kind::combine(hn::ConcatEven(F32(), b, a), hn::ConcatOdd(F32(), b, a));
    };
    std::int64_t width = lanes();
    for (std::int64_t count = rows; width > 1 && count > 1; width /= 2, count = (count + 1) / 2) {
      for (std::int64_t i = 0; i < count / 2; ++i) {
        hn::Store(pairs(hn::Load(F32(), of(2 * i)), hn::Load(F32(), of(2 * i + 1))), F32(), of(i));
      }
      if (count % 2 == 0) continue;
      const Vector last = hn::Load(F32(), of(count - 1));
      hn::Store(pairs(last, last), F32(), of(count / 2));
    }
    Vector rest = hn::Load(F32(), of(0));
    for (; width > 1; width /= 2) rest = pairs(rest, rest);
    hn::Store(rest, F32(), of(0));
  }

  /// Once reduced: one row's total, all, and those of a vector of rows from a multiple of lanes()
  /// on.
  HWY_INLINE float operator[](std::int64_t row) const {
    return data_[static_cast<std::size_t>(row)];
  }
  HWY_INLINE const float* totals() const { return data_.data(); }
  HWY_INLINE Vector from(std::int64_t row) const { return hn::Load(F32(), data_.data() + row); }
  HWY_INLINE void set(std::int64_t row, Vector totals) {
    hn::Store(totals, F32(), data_.data() + row);
  }

 private:
  HWY_INLINE float* of(std::int64_t row) { return data_.data() + row * lanes(); }

  // With one vector to spare, so that neighbouring tables do not lie a multiple of 4 KiB apart.
  HWY_ALIGN
  std::array<float, (kMaxTileRows + 1) * std::min<std::size_t>(kMaxChunk, kLongestChunk) / 4> data_;
};

/// The four parts as one vector. A Short has only the first.
HWY_INLINE Vector joined(Wholes /*positions*/, Floats all) {
  return hn::Add(hn::Add(part<0>(all), part<1>(all)), hn::Add(part<2>(all), part<3>(all)));
}
HWY_INLINE Vector joined(Short /*positions*/, Floats all) { return part<0>(all); }

/// Raises a running absolute maximum to the magnitudes at one position.
HWY_INLINE Ints raise_absmax(Whole /*at*/, Ints absmax, Floats all) {
  return raise_absmax(absmax, all);
}
HWY_INLINE Ints raise_absmax(Short /*at*/, Ints absmax, Floats all) {
  return hn::Max(absmax, magnitude_bits(part<0>(all)));
}

/// Whether each lane lies from `low` to `high`; NaN does not.
HWY_INLINE hn::Mask<F32> between(float low, Vector values, float high) {
  return hn::And(hn::Ge(values, hn::Set(F32(), low)), hn::Le(values, hn::Set(F32(), high)));
}

/// Whether gains_for will do for rows with these sums of squares.
HWY_INLINE hn::Mask<F32> is_ordinary(Vector squares, double epsilon) {
  return between(kLeastSquares, squares, epsilon <= kMostSquares ? kMostSquares : 0);
}

HWY_INLINE Vector gains_for(Vector variance, double epsilon) {
  const Vector deviation = hn::Sqrt(hn::Add(variance, hn::Set(F32(), static_cast<float>(epsilon))));
  return hn::Div(hn::Set(F32(), 1), deviation);
}

/// Which lanes are rows of the tile, in a vector of rows from `row` on.
HWY_INLINE hn::Mask<F32> rows_from(std::int64_t row, std::int64_t rows) {
  return first_lanes(F32(), std::min(rows - row, lanes()));
}

/// Whether a mask holds for all of those.
HWY_INLINE bool all_rows(hn::Mask<F32> mask, std::int64_t row, std::int64_t rows) {
  return hn::AllFalse(F32(), hn::AndNot(mask, rows_from(row, rows)));
}

/// Sets one field of a vector of rows.
template <class Values>
HWY_INLINE void set_field(RowStates states, int field, std::int64_t row, Values values) {
  hn::StoreU(part<0>(values), F32(), &states.at(field, row));
}

HWY_INLINE void set_complete(RowStates states, std::int64_t row, hn::Mask<F32> complete) {
  set_field(states, RowStates::kComplete, row, hn::IfThenElseZero(complete, hn::Set(F32(), 1)));
}

template <class Values>
HWY_INLINE void set_norms(RowStates states, std::int64_t row, Values mean, Vector gain,
                          Values shift) {
  set_field(states, RowStates::kPrescale, row, 1.0F);
  set_field(states, RowStates::kMean, row, mean);
  set_field(states, RowStates::kGain, row, gain);
  set_field(states, RowStates::kShift, row, shift);
}

}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
