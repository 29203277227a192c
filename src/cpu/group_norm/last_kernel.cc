// The kernels of group_norm for channels-last tensors. Each lane follows one channel down the
// pixels, about a pivot of its own, so nothing is transposed.

#include "cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/group_norm/last_kernel.cc"
#include <hwy/foreach_target.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "cpu/group_norm/group_terms-inl.h"
#include "cpu/simd/activations-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {
namespace {

/// One chunk of columns of a dense matrix. Where the matrix is narrower, the other lanes run on
/// into the next row; lanes never mix, and nobody reads those.
template <class Format>
class Strip {
 public:
  HWY_INLINE Strip(const Operand& x, Extent extent, const float* bias, std::int64_t column)
      : x_(x),
        width_(extent.columns),
        column_(column),
        size_(extent.rows * extent.columns),
        bias_(bias == nullptr ? nullptr : bias + column) {}

  HWY_INLINE Floats at_row(std::int64_t row) const {
    const std::int64_t index = row * width_ + column_;
    const Floats values = HWY_LIKELY(index <= size_ - chunk())
                              ? load<Format>(Whole{index}, x_)
                              : load<Format>(Tail{index, size_ - index}, x_);
    return HWY_UNLIKELY(bias_ != nullptr) ? add(values, load_table(bias_)) : values;
  }

  /// Calls body(values) for the rows [first, last), and prefetches from `ahead` on, in order.
  template <class Body>
  HWY_INLINE void for_rows(std::int64_t first, std::int64_t last, std::int64_t ahead,
                           const Body& body) const {
    // Only the matrix's last rows can be too short for a whole chunk.
    std::int64_t whole = last;
    while (whole > first && (whole - 1) * width_ + column_ > size_ - chunk()) --whole;
    if (bias_ == nullptr) {
      for (; first < whole; ++first, ahead += chunk()) {
        prefetch_ahead<Format>(Whole{ahead}, x_);
        body(load<Format>(Whole{first * width_ + column_}, x_));
      }
    }
    for (; first < last; ++first) body(at_row(first));
  }

 private:
  Operand x_;
  std::int64_t width_;
  std::int64_t column_;
  std::int64_t size_;
  const float* bias_;
};

HWY_INLINE void add_to_doubles(Floats all, double* totals) {
  const hn::Repartition<double, F32> f64;
  const auto one = [&](Vector vector, double* to) ONEPASS_LAMBDA {
    hn::StoreU(hn::Add(hn::LoadU(f64, to), hn::PromoteLowerTo(f64, vector)), f64, to);
    to += lanes() / 2;
    hn::StoreU(hn::Add(hn::LoadU(f64, to), hn::PromoteUpperTo(f64, vector)), f64, to);
  };
  one(part<0>(all), totals);
  one(part<1>(all), totals + lanes());
  one(part<2>(all), totals + 2 * lanes());
  one(part<3>(all), totals + 3 * lanes());
}

/// Adds the sums of d = distance(values) and d^2 over one block of rows to the tables.
template <class Format, class Distance>
HWY_INLINE void add_block(const Strip<Format>& strip, std::int64_t first, std::int64_t last,
                          std::int64_t ahead, const Distance& distance, double* sums,
                          double* squares) {
  Floats sum = splat(0);
  Floats square = splat(0);
  strip.for_rows(first, last, ahead, [&](Floats values) ONEPASS_LAMBDA {
    const Floats d = distance(values);
    sum = add(sum, d);
    square = mul_add(d, d, square);
  });
  add_to_doubles(sum, sums);
  add_to_doubles(square, squares);
}

HWY_INLINE Vector larger_magnitude(Vector absmax, Vector value) {
  return from_bits(hn::Max(bits_of(absmax), magnitude_bits(value)));
}
ONEPASS_LIFT(larger_magnitudes, larger_magnitude)

/// Measures a strip again, with each column scaled into range and summed about its true mean.
template <class Format>
HWY_NOINLINE void measure_carefully(const Strip<Format> strip, Extent extent, float* pivots,
                                    double* means, double* squares) {
  Floats absmaxes = splat(0);
  strip.for_rows(0, extent.rows, 0, [&](Floats values) ONEPASS_LAMBDA {
    absmaxes = larger_magnitudes(absmaxes, values);
  });
  std::array<float, kMaxChunk> scales{};
  store_table(absmaxes, scales.data());
  for (std::int64_t lane = 0; lane < chunk(); ++lane) {
    float& scale = scales[static_cast<std::size_t>(lane)];
    scale = std::ldexp(1.0F, -std::clamp(std::ilogb(scale), -126, 126));
    pivots[lane] = std::isfinite(pivots[lane]) ? pivots[lane] * scale : 0;
  }
  const auto distance = [&](Floats values) ONEPASS_LAMBDA {
    return mul_sub(values, load_table(scales.data()), load_table(pivots));
  };
  for (int round = 0, far = 1; round < 3 && far > 0; ++round) {
    std::fill_n(means, chunk(), 0);
    std::fill_n(squares, chunk(), 0);
    for (std::int64_t first = 0; first < extent.rows; first += kChunksPerBlock) {
      add_block(strip, first, std::min(extent.rows, first + kChunksPerBlock), 0, distance, means,
                squares);
    }
    far = 0;
    for (std::int64_t lane = 0; lane < extent.columns; ++lane) {
      const BlockSums sums{static_cast<double>(extent.rows), scales[static_cast<std::size_t>(lane)],
                           pivots[lane], means[lane], squares[lane]};
      far += sums.near_mean() ? 0 : 1;
      pivots[lane] = sums.scaled_mean();
      means[lane] = sums.moments().mean / sums.scale;
      squares[lane] = sums.moments().squares / (sums.scale * sums.scale);
    }
  }
}

/// Turns a strip's sums into moments, in place. Returns whether all of them can be trusted.
HWY_INLINE bool finish_strip(Extent extent, const float* pivots, double* means, double* squares) {
  const hn::ScalableTag<double> f64;
  const auto constant = [&](double value) ONEPASS_LAMBDA { return hn::Set(f64, value); };
  const auto share = constant(1 / static_cast<double>(extent.rows));
  bool trusted = true;
  for (std::int64_t lane = 0; lane < extent.columns; lane += lanes() / 2) {
    const auto pivot =
        hn::PromoteTo(f64, hn::LoadU(hn::Rebind<float, decltype(f64)>(), pivots + lane));
    const auto sum = hn::LoadU(f64, means + lane);
    const auto square = hn::LoadU(f64, squares + lane);
    const auto distance = hn::Mul(sum, share);
    const auto cancelled = hn::Mul(sum, distance);
    // BlockSums' two tests. Beside a pivot of ordinary size no square can underflow, so a constant
    // channel passes too.
    const auto large_enough =
        hn::Or(hn::Ge(square, constant(kLeastSquares)), hn::Ge(hn::Abs(pivot), constant(0x1p-30)));
    const auto good = hn::And(hn::And(large_enough, hn::IsFinite(square)),
                              hn::Le(cancelled, hn::Mul(square, constant(kMostCancelled))));
    trusted &= hn::AllFalse(
        f64, hn::AndNot(good, hn::FirstN(f64, static_cast<std::size_t>(extent.columns - lane))));
    hn::StoreU(hn::Add(pivot, distance), f64, means + lane);
    hn::StoreU(hn::Sub(square, cancelled), f64, squares + lane);
  }
  return trusted;
}

template <class Format>
HWY_NOINLINE void measure_strips(Operand x, Extent extent, const ColumnTables tables) {
  const auto [rows, width] = extent;
  x.ahead = 0;
  for (std::int64_t column = 0; column < width; column += chunk()) {
    // The mean of eight rows spread over the matrix: exact if they are equal.
    const Strip<Format> strip(x, extent, tables.bias, column);
    const auto pair = [&, count = rows](std::int64_t i) ONEPASS_LAMBDA {
      return add(strip.at_row((4 * i + 1) * count / 16), strip.at_row((4 * i + 3) * count / 16));
    };
    store_table(mul(add(add(pair(0), pair(1)), add(pair(2), pair(3))), 0.125F),
                tables.pivots + column);
  }
  std::fill_n(tables.means, round_up(width, chunk()), 0);
  std::fill_n(tables.squares, round_up(width, chunk()), 0);
  for (std::int64_t first = 0; first < rows; first += kChunksPerBlock) {
    const std::int64_t last = std::min(rows, first + kChunksPerBlock);
    // Strips jump through this block of rows, while between them they prefetch the next in order.
    const std::int64_t next = std::min(last, rows - (last - first)) * width;
    for (std::int64_t column = 0; column < width; column += chunk()) {
      const Floats pivots = load_table(tables.pivots + column);
      add_block(
          Strip<Format>(x, extent, tables.bias, column), first, last,
          next + column * (last - first),
          [&](Floats values) ONEPASS_LAMBDA { return sub(values, pivots); }, tables.means + column,
          tables.squares + column);
    }
  }
  for (std::int64_t column = 0; column < width; column += chunk()) {
    const Extent used{rows, std::min(chunk(), width - column)};
    if (!finish_strip(used, tables.pivots + column, tables.means + column,
                      tables.squares + column)) {
      measure_carefully(Strip<Format>(x, extent, tables.bias, column), used, tables.pivots + column,
                        tables.means + column, tables.squares + column);
    }
  }
}

/// One sweep covers all pixels; the position in the tables wraps around.
template <class Format, Activation kActivation>
HWY_NOINLINE void normalize_run(const Operand x, const Operand y, std::int64_t count,
                                const ChannelTables tables) {
  const bool stream = can_stream(y);
  const std::int64_t advance = chunk() % tables.channels;
  const bool folded = tables.folded;
  std::int64_t channel = 0;
  sweep(0, count, [&](auto at) ONEPASS_LAMBDA {
    const auto entries = [&](const float* table)
                             ONEPASS_LAMBDA { return load_table(table + channel); };
    prefetch_ahead<Format>(at, x);
    Floats values = load<Format>(at, x);
    if (HWY_UNLIKELY(!folded)) {
      if (tables.bias != nullptr) values = add(values, entries(tables.bias));
      values = mul(mul_sub(values, entries(tables.prescale), entries(tables.mean)),
                   entries(tables.gain));
    }
    values = mul_add(values, entries(tables.weight), entries(tables.offset));
    store<Format>(at, y, activate<kActivation, kDegreeFor<Format>>(values), stream);
    channel += advance;
    channel = channel < tables.channels ? channel : channel - tables.channels;
  });
}

bool all_fold(const float* factors, std::int64_t count) { return factors_fold(factors, count); }

/// A group's last vector runs into the next group, which then writes over it.
void fold_groups(const Normalizer* norms, Extent extent, const float* gamma, const float* beta,
                 float* weight, float* offset) {
  for (std::int64_t group = 0; group < extent.rows; ++group) {
    const Vector gain = hn::Set(F32(), norms[group].gain);
    const Vector mean = hn::Set(F32(), norms[group].mean);
    for (auto i = group * extent.columns; i < (group + 1) * extent.columns; i += lanes()) {
      const Vector product = hn::Mul(gain, hn::LoadU(F32(), gamma + i));
      hn::StoreU(product, F32(), weight + i);
      hn::StoreU(hn::NegMulAdd(mean, product, hn::LoadU(F32(), beta + i)), F32(), offset + i);
    }
  }
}

void measure_columns(const Operand& x, Extent extent, const ColumnTables& tables) {
  with_format(x.dtype, [&]<class Format>(Format)
                           ONEPASS_LAMBDA { measure_strips<Format>(x, extent, tables); });
}

void normalize_pixels(const Operand& x, const Operand& y, std::int64_t count,
                      const ChannelTables& tables, Activation activation) {
  with_norm_activation(x.dtype, activation, [&]<class Format>(Format, auto tag) ONEPASS_LAMBDA {
    normalize_run<Format, tag()>(x, y, count, tables);
  });
}

}  // namespace
}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onepass::cpu {

bool all_fold(const float* factors, std::int64_t count) {
  return ONEPASS_DISPATCH(all_fold)(factors, count);
}

void fold_groups(const Normalizer* norms, Extent extent, const float* gamma, const float* beta,
                 float* weight, float* offset) {
  ONEPASS_DISPATCH(fold_groups)(norms, extent, gamma, beta, weight, offset);
}

void measure_columns(const Operand& x, Extent extent, const ColumnTables& tables) {
  ONEPASS_DISPATCH(measure_columns)(x, extent, tables);
}

void normalize_pixels(const Operand& x, const Operand& y, std::int64_t count,
                      const ChannelTables& tables, Activation activation) {
  ONEPASS_DISPATCH(normalize_pixels)(x, y, count, tables, activation);
}

}  // namespace onepass::cpu
#endif
