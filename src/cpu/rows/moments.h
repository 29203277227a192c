#pragma once

// The scalar half of the statistics: merging blocks, and turning moments into a normalization.

#include <algorithm>
#include <cmath>
#include <limits>

namespace onepass::cpu {

/// Welford's state. RMS norms keep the mean at zero, which makes `squares` the plain sum.
struct Moments {
  double count;
  double mean;
  double squares;  ///< the sum of squared distances from the mean

  double variance() const { return squares / count; }

  /// Chan's formula. The order of merges is part of the result's bits.
  void merge(const Moments& other) {
    if (count == 0) {
      *this = other;
      return;
    }
    const double share = other.count / (count + other.count);
    const double distance = other.mean - mean;
    squares += other.squares + distance * distance * count * share;
    mean += distance * share;
    count += other.count;
  }
};

/// Under this sum of squares, squares that underflowed may matter.
inline constexpr float kLeastSquares = 0x1p-85F;
/// Up to this sum of squares, and this epsilon, float32 can finish a row.
inline constexpr float kMostSquares = 0x1p100F;
/// The share of a sum of squares that moving it to the mean may cancel: two bits.
inline constexpr double kMostCancelled = 0.75;

/// The sums of d and d^2 over a block, where d = x * scale - pivot.
struct BlockSums {
  double count;
  double scale;
  double pivot;
  double sum;
  double squares;

  bool in_range() const {
    return squares >= kLeastSquares && squares <= std::numeric_limits<float>::max();
  }
  bool near_mean() const { return sum * sum <= kMostCancelled * count * squares; }
  float scaled_mean() const { return static_cast<float>(pivot + sum / count); }

  Moments moments() const {
    const double distance = sum / count;
    return {count, pivot + distance, std::max(squares - sum * distance, 0.0)};
  }
};

/// normalized = (x * prescale - mean) * gain + shift. `shift` carries the part of the mean that
/// one float32 cannot; `prescale` is a power of two, and 1 unless the row is extreme.
struct Normalizer {
  float prescale;
  float mean;
  float gain;
  float shift;
};

inline constexpr Normalizer kIdentity{.prescale = 1, .mean = 0, .gain = 1, .shift = -0.0F};

inline Normalizer normalizer_for(const Moments& moments, double epsilon) {
  const double deviation = std::sqrt(moments.variance() + epsilon);
  double prescale = 1;
  double gain = 1 / deviation;
  if (deviation > 0x1p60) [[unlikely]] {
    prescale = 0x1p-70;
    gain *= 0x1p70;
  } else if (deviation < 0x1p-60 && deviation > 0) [[unlikely]] {
    // Beside a large mean, so small a deviation is epsilon's alone: the row is constant.
    prescale = std::abs(moments.mean) < 0x1p50 ? 0x1p70 : 1;
    gain = std::min<double>(gain / prescale, std::numeric_limits<float>::max());
  }
  const double mean = moments.mean * prescale;
  const auto rounded = static_cast<float>(mean);
  return {.prescale = static_cast<float>(prescale),
          .mean = rounded,
          .gain = static_cast<float>(gain),
          .shift = static_cast<float>(-(mean - rounded) * gain)};
}

}  // namespace onepass::cpu
