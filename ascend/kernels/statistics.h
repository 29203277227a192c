#pragma once

// Blocked Welford statistics without float64, which the device lacks. Each block is summed about
// its own pivot, and blocks are merged by Chan's formula into sums of two float32s.

#include "kernel_operator.h"
#include "kernels/operands.h"

namespace onepass::ascend::kernel {

/// A number kept as high + low.
struct Pair {
  float high;
  float low;
};

/// Knuth's two-sum, whose low part is the rounding error of its high part.
__aicore__ inline Pair exact_sum(float a, float b) {
  const float high = a + b;
  if (!is_finite(high)) return {high, 0};
  const float taken = high - a;
  return {high, (a - (high - taken)) + (b - taken)};
}

__aicore__ inline Pair plus(const Pair& pair, float value) {
  const Pair sum = exact_sum(pair.high, value);
  return exact_sum(sum.high, sum.low + pair.low);
}

/// The statistics of a row times `prescale`.
struct Moments {
  float prescale;
  int32_t count;
  Pair mean;
  Pair squares;  ///< about the mean
  float gain;    ///< 1 / sqrt(variance + epsilon), once complete
  bool complete;
};

/// Adds a block of `count` elements, whose mean is pivot + residue.
__aicore__ inline void merge(Moments& total, int32_t count, float pivot, float residue,
                             float squares) {
  const auto before = static_cast<float>(total.count);
  total.count += count;
  if (total.count == count) {
    total.mean = exact_sum(pivot, residue);
    total.squares = {squares, 0};
    return;
  }
  const float delta = (pivot - total.mean.high) + (residue - total.mean.low);
  const float step = delta * (static_cast<float>(count) / static_cast<float>(total.count));
  total.mean = plus(total.mean, step);
  total.squares = plus(total.squares, squares + delta * step * before);
}

enum class Norm : uint8_t {
  kRms,    ///< each row, about zero
  kLayer,  ///< each row, about its mean
  kGroup,  ///< all rows of a band together
};

class Statistics {
 public:
  /// `spare` is room for one row of a tile, or unless the norm is kRms, for one block of it.
  __aicore__ inline Statistics(const Grid& grid, Norm norm, const Epsilon& epsilon,
                               Reducer& reducer, const Floats& spare)
      : grid_(grid), norm_(norm), epsilon_(epsilon), reducer_(reducer), spare_(spare) {}

  /// Measures a band, whose tiles come from kernel.fetch(tile, pass). Only a band with a row out
  /// of range takes a second pass.
  template <class Kernel>
  __aicore__ inline void measure(Kernel& kernel, const Band& band) {
    for (int32_t i = 0; i < results(band); ++i) moments_.at[i] = {1, 0, {}, {}, 0, false};
    if (!sweep(kernel, band, Pass::kFirst)) sweep(kernel, band, Pass::kAgain);
  }

  /// x = (x - mean) / sqrt(variance + epsilon), for part of a row of the band.
  __aicore__ inline void normalize(const Floats& x, int32_t row, int32_t count) {
    const Moments& moments = moments_of(row);
    if (moments.prescale != 1) AscendC::Muls(x, x, moments.prescale, count);
    if (norm_ != Norm::kRms) {
      AscendC::Adds(x, x, -moments.mean.high, count);
      AscendC::Adds(x, x, -moments.mean.low, count);
    }
    AscendC::Muls(x, x, moments.gain, count);
  }

  __aicore__ inline float mean(int32_t index) const {
    return moments_.at[index].mean.high / moments_.at[index].prescale;
  }
  __aicore__ inline float variance(int32_t index) const {
    const Moments& moments = moments_.at[index];
    return variance_of(moments) / moments.prescale / moments.prescale;
  }

  /// Writes the band's means and variances to the elements that `where` gives.
  __aicore__ inline void write(ScalarWriter& writer, GM_ADDR to_mean, GM_ADDR to_variance,
                               const Band& where) const {
    PerRow<float> means{};
    PerRow<float> variances{};
    for (int32_t i = 0; i < where.rows; ++i) {
      means.at[i] = mean(i);
      variances.at[i] = variance(i);
    }
    writer.write(to_mean, where, means);
    writer.write(to_variance, where, variances);
  }

 private:
  /// Below this, squares that were lost to underflow could matter.
  static constexpr float kFaint = 0x1p-80F;

  __aicore__ inline int32_t results(const Band& band) const {
    return norm_ == Norm::kGroup ? 1 : band.rows;
  }
  __aicore__ inline Moments& moments_of(int32_t row) {
    return moments_.at[norm_ == Norm::kGroup ? 0 : row];
  }
  __aicore__ static inline float variance_of(const Moments& moments) {
    return moments.squares.high / static_cast<float>(moments.count);
  }

  /// Returns whether every row is complete.
  template <class Kernel>
  __aicore__ inline bool sweep(Kernel& kernel, const Band& band, Pass pass) {
    for (Tile tile = first_tile(grid_, band); tile.rows > 0; tile = next_tile(grid_, band, tile)) {
      const Floats x = kernel.fetch(tile, pass);
      if (norm_ == Norm::kRms) {
        add_squares(x, tile);
      } else {
        add_blocks(x, tile);
      }
    }
    bool complete = true;
    for (int32_t i = 0; i < results(band); ++i) {
      if (!moments_.at[i].complete) finish(moments_.at[i]);
      complete = complete && moments_.at[i].complete;
    }
    return complete;
  }

  /// x * prescale - origin, in x itself if that changes nothing.
  __aicore__ inline Floats shifted(const Floats& x, float prescale, float origin, int32_t count) {
    if (prescale == 1 && origin == 0) return x;
    if (prescale != 1) AscendC::Muls(spare_, x, prescale, count);
    AscendC::Adds(spare_, prescale != 1 ? spare_ : x, -origin, count);
    return spare_;
  }

  /// No sum depends on another, so one wait serves the whole tile.
  __aicore__ inline void add_squares(const Floats& x, const Tile& tile) {
    int32_t index = 0;
    for (int32_t row = 0; row < tile.rows; ++row) {
      if (moments_.at[row].complete) continue;
      const Floats values =
          shifted(x[row * grid_.pitch], moments_.at[row].prescale, 0, tile.columns);
      AscendC::Mul(spare_, values, values, tile.columns);
      for (int32_t done = 0; done < tile.columns; done += kBlock) {
        reducer_.start_sum(index++, spare_[done], at_most(kBlock, tile.columns - done));
      }
    }
    reducer_.wait();
    index = 0;
    for (int32_t row = 0; row < tile.rows; ++row) {
      Moments& moments = moments_.at[row];
      for (int32_t done = 0; done < tile.columns && !moments.complete; done += kBlock) {
        merge(moments, at_most(kBlock, tile.columns - done), 0, 0, reducer_.result(index++));
      }
    }
    reducer_.release();
  }

  __aicore__ inline void add_blocks(const Floats& x, const Tile& tile) {
    for (int32_t row = 0; row < tile.rows; ++row) {
      Moments& moments = moments_of(row);
      for (int32_t done = 0; done < tile.columns && !moments.complete; done += kBlock) {
        add_block(moments, x[row * grid_.pitch + done], at_most(kBlock, tile.columns - done));
      }
    }
  }

  __aicore__ inline void add_block(Moments& moments, const Floats& x, int32_t count) {
    const auto size = static_cast<float>(count);
    // Summed about an element, a constant block gives its own value, however large.
    float pivot = reducer_.first(x) * moments.prescale;
    pivot += reducer_.sum(shifted(x, moments.prescale, pivot, count), count) / size;
    const Floats deviations = shifted(x, moments.prescale, pivot, count);
    const float residue = reducer_.sum(deviations, count) / size;
    AscendC::Mul(spare_, deviations, deviations, count);
    merge(moments, count, pivot, residue, reducer_.sum(spare_, count) - residue * residue * size);
  }

  /// Completes a row, or starts it again with a prescale.
  __aicore__ inline void finish(Moments& moments) {
    const float prescale = moments.prescale;
    const float epsilon = prescale > 1 ? epsilon_.rescaled : epsilon_.plain * prescale * prescale;
    const float spread = variance_of(moments) + epsilon;
    // Around a larger mean, so faint a row is constant, and scaling it up could overflow.
    const bool faint = spread < kFaint && moments.mean.high >= -1 && moments.mean.high <= 1;
    if (prescale == 1 && (faint || !is_finite(spread))) {
      moments = {faint ? kRescale : 1 / kRescale, 0, {}, {}, 0, false};
    } else {
      moments.gain = 1 / AscendC::Std::sqrt(spread);
      moments.complete = true;
    }
  }

  const Grid& grid_;
  Norm norm_;
  Epsilon epsilon_;
  Reducer& reducer_;
  Floats spare_;
  PerRow<Moments> moments_{};
};

}  // namespace onepass::ascend::kernel
