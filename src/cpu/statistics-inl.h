// Moments of a row, by Welford's method in blocked form. A block is summed in float32 about a
// pivot near its mean, and blocks are merged in float64. A `Source` maps a position to Floats.

#if defined(ONEPASS_CPU_STATISTICS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ONEPASS_CPU_STATISTICS_INL_H_
#undef ONEPASS_CPU_STATISTICS_INL_H_
#else
#define ONEPASS_CPU_STATISTICS_INL_H_
#endif

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

#include "cpu/moments.h"
#include "cpu/sweep-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {

/// Each float32 accumulator takes at most this many terms, which keeps its error under 1e-6.
inline constexpr std::int64_t kStepsPerBlock = 32;

/// Under this sum of squares, squares that underflowed may matter.
inline constexpr double kLeastSquares = 0x1p-85;
/// The share of a sum of squares that moving it to the mean may cancel: two bits.
inline constexpr double kMostCancelled = 0.75;

/// For a sweep that has nothing else to do.
struct Nothing {
  template <class At>
  HWY_INLINE void operator()(At /*at*/, Floats /*x*/) const {}
};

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

template <class Source, class Also>
HWY_INLINE BlockSums block_sums(const Source& source, std::int64_t first, std::int64_t last,
                                float scale, float pivot, const Also& also) {
  Floats sum = splat(0);
  Floats squares = splat(0);
  sweep(first, last, [&](auto at) ONEPASS_LAMBDA {
    const Floats x = source(at);
    also(at, x);
    const Floats d = inside(at, mul_sub(x, scale, pivot));
    sum = add(sum, d);
    squares = mul_add(d, d, squares);
  });
  return {static_cast<double>(last - first), scale, pivot, sum_of(sum), sum_of(squares)};
}

/// The moments of a block whose values are tiny, huge, constant or not finite.
template <class Source>
HWY_NOINLINE Moments careful_moments(const Source source, std::int64_t first, std::int64_t last,
                                     bool centered) {
  Ints peaks = ints(0);
  sweep(first, last,
        [&](auto at) ONEPASS_LAMBDA { peaks = raise_peak(peaks, inside(at, source(at))); });
  const double peak = peak_of(peaks);
  const auto count = static_cast<double>(last - first);
  if (peak == 0) return {count, 0, 0};
  if (!std::isfinite(peak)) {
    constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
    return centered ? Moments{count, kNaN, kNaN} : Moments{count, 0, peak};
  }
  const int exponent = std::clamp(std::ilogb(peak), -126, 126);
  BlockSums sums{
      .count = count, .scale = std::ldexp(1.0, -exponent), .pivot = 0, .sum = 0, .squares = 0};
  // The first round finds the mean roughly, the second to the last bit; the third sums about it.
  for (int round = 0; round < (centered ? 3 : 1); ++round) {
    sums = block_sums(source, first, last, static_cast<float>(sums.scale), sums.scaled_mean(),
                      Nothing());
  }
  if (!centered) sums.sum = 0;
  const Moments scaled = sums.moments();
  return {count, std::ldexp(scaled.mean, exponent), std::ldexp(scaled.squares, 2 * exponent)};
}

/// The moments of [0, count) about their mean. also(at, x) sees each position at least once.
template <class Source, class Also = Nothing>
HWY_INLINE Moments centered_moments(const Source& source, std::int64_t count,
                                    const Also& also = {}) {
  // Hidden from the compiler, so that the subtraction stays on the multiply-add units, which the
  // widening and the sums leave half idle.
  const volatile float hidden_one = 1;
  const float one = hidden_one;
  Moments total{};
  for (std::int64_t first = 0; first < count; first += kStepsPerBlock * step()) {
    const std::int64_t last = std::min(count, first + kStepsPerBlock * step());
    float pivot =
        last - first >= step()
            ? sum_of(source(Whole{first})) * (1 / static_cast<float>(step()))
            : sum_of(inside(Tail{first, last - first}, source(Tail{first, last - first}))) /
                  static_cast<float>(last - first);
    for (bool retried = false;; retried = true) {
      const BlockSums sums = block_sums(source, first, last, one, pivot, also);
      if (sums.in_range() && sums.near_mean()) [[likely]] {
        total.merge(sums.moments());
        break;
      }
      if (retried || !sums.in_range()) {
        total.merge(careful_moments(source, first, last, true));
        break;
      }
      pivot = sums.scaled_mean();
    }
  }
  return total;
}

/// The moments of [0, count) about zero. also(at, x) sees each position once, in the same sweep.
template <class Source, class Also>
HWY_INLINE Moments raw_moments(const Source& source, std::int64_t count, const Also& also) {
  double total = 0;
  for (std::int64_t first = 0; first < count; first += kStepsPerBlock * step()) {
    const std::int64_t last = std::min(count, first + kStepsPerBlock * step());
    Floats squares = splat(0);
    sweep(first, last, [&](auto at) ONEPASS_LAMBDA {
      const Floats x = source(at);
      squares = mul_add(x, x, squares);
      also(at, x);
    });
    const BlockSums sums{.count = 0, .scale = 1, .pivot = 0, .sum = 0, .squares = sum_of(squares)};
    total += sums.in_range() ? sums.squares : careful_moments(source, first, last, false).squares;
  }
  return {static_cast<double>(count), 0, total};
}

}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
