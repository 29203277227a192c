#pragma once

// What is learnt of the rows of a tile, between measuring them and writing them.

#include <array>
#include <cstddef>
#include <cstdint>

#include "base/arithmetic.h"
#include "cpu/rows/moments.h"

namespace onepass::cpu {

inline constexpr std::int64_t kMaxTileRows = 128;

/// Rows are reduced in slices of this many columns, merged in order, under every strategy. That is
/// why a row's bits do not depend on the plan. No tile that is measured is wider.
inline constexpr std::int64_t kSliceColumns = 16384;

/// What one pass learns about a row, or about a slice of it.
struct RowPartial {
  Moments moments;
  std::array<float, 2> absmaxes;  ///< the largest magnitude in each quantized branch, or NaN
};

/// What is known of a row once its partials are merged.
struct RowState {
  Normalizer norm;
  std::array<float, 2> multipliers;  ///< Q / absmax; 0 makes every quantized value 0
  std::array<float, 2> scalars;      ///< the row's own outputs: mean and variance, or the scales
  bool complete;                     ///< no further pass is needed
};

/// The complete state of a norm's row.
inline RowState norm_state(const Moments& moments, double epsilon) {
  return {.norm = normalizer_for(moments, epsilon),
          .multipliers = {},
          .scalars = {static_cast<float>(moments.mean), static_cast<float>(moments.variance())},
          .complete = true};
}

/// A view of the states of a tile's rows. Each field has a table of its own, so that a kernel can
/// fill in a vector of rows at a time.
class RowStates {
 public:
  enum Field : std::uint8_t {
    kPrescale,
    kMean,
    kGain,
    kShift,
    kMultiplier,
    kSecondMultiplier,
    kScalar,
    kSecondScalar,
    kComplete,  ///< 1 or 0
  };

  struct alignas(kCacheLine) Storage {
    std::array<float, (kComplete + 1) * kMaxTileRows> floats;
  };

  explicit RowStates(Storage& storage) : data_(storage.floats.data()) {}

  /// The states from a later row on.
  RowStates from(std::int64_t row) const { return RowStates(data_ + row); }

  float& at(int field, std::int64_t row) const { return data_[field * kMaxTileRows + row]; }
  bool complete(std::int64_t row) const { return at(kComplete, row) != 0; }

  Normalizer norm(std::int64_t row) const {
    return {at(kPrescale, row), at(kMean, row), at(kGain, row), at(kShift, row)};
  }

  RowState operator[](std::int64_t row) const {
    return {norm(row),
            {at(kMultiplier, row), at(kSecondMultiplier, row)},
            {at(kScalar, row), at(kSecondScalar, row)},
            complete(row)};
  }

  void set(std::int64_t row, const RowState& state) const {
    const auto& [norm, multipliers, scalars, complete] = state;
    int field = 0;
    for (const float value : {norm.prescale, norm.mean, norm.gain, norm.shift, multipliers[0],
                              multipliers[1], scalars[0], scalars[1], complete ? 1.0F : 0.0F}) {
      at(field++, row) = value;
    }
  }

 private:
  explicit RowStates(float* data) : data_(data) {}

  float* data_;
};

}  // namespace onepass::cpu
