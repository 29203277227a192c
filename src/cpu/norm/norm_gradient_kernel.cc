// The backward pass of the row norms. With n the normalized row and g = dy * gamma,
//   dx = (g - mean(g) - n * mean(g * n)) / deviation
// where an RMS norm has no mean(g).

#include "cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/norm/norm_gradient_kernel.cc"
#include <hwy/foreach_target.h>

#include <algorithm>
#include <cmath>

#include "base/scalar.h"
#include "cpu/norm/norm_kernels.h"
#include "cpu/simd/specialize-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {
namespace {

/// Elements that are summed in float32, before their sum is added in float64.
constexpr std::int64_t kBlock = 1024;

HWY_INLINE Vector folded(Floats all) {
  return hn::Add(hn::Add(part<0>(all), part<1>(all)), hn::Add(part<2>(all), part<3>(all)));
}

HWY_INLINE Vector plus_products(Vector sum, Floats a, Floats b) {
  const Vector first = hn::MulAdd(part<1>(a), part<1>(b), hn::MulAdd(part<0>(a), part<0>(b), sum));
  return hn::Add(first, hn::MulAdd(part<3>(a), part<3>(b), hn::Mul(part<2>(a), part<2>(b))));
}

/// Means over a row, where d is x less a centre.
struct Means {
  double d, dd, g, gd;
};

template <class Format, bool kIsRms>
struct RowPass {
  /// Puts x1 + x2 + bias in scratch, and returns a centre near its mean.
  HWY_INLINE float stage() const {
    const float pivot = kIsRms ? 0 : load_float(x1.data, x1.dtype);
    double total = 0;
    for (std::int64_t first = 0; first < columns; first += kBlock) {
      Floats sums = splat(0);
      sweep(first, std::min(columns, first + kBlock), [&](auto at) ONEPASS_LAMBDA {
        Floats x = load<Format>(at, x1);
        if (x2.present()) x = add(x, load<Format>(at, x2));
        if (o.bias != nullptr) x = add(x, load_table(o.bias + at.index));
        store_table(x, o.row + at.index);
        if constexpr (!kIsRms) sums = add(sums, inside(at, sub(x, pivot)));
      });
      if constexpr (!kIsRms) total += sum_of(sums);
    }
    return static_cast<float>(pivot + total / static_cast<double>(columns));
  }

  template <class At>
  HWY_INLINE Floats scaled(At at, Floats incoming) const {
    const Floats gamma = o.gamma == nullptr ? splat(1) : load_table(o.gamma + at.index);
    return mul(incoming, add(gamma, o.gamma_offset));
  }

  HWY_INLINE Means measure(float centre) const {
    Means sums{};
    for (std::int64_t first = 0; first < columns; first += kBlock) {
      Vector d_sum = hn::Zero(F32());
      Vector dd_sum = d_sum;
      Vector g_sum = d_sum;
      Vector gd_sum = d_sum;
      sweep(first, std::min(columns, first + kBlock), [&](auto at) ONEPASS_LAMBDA {
        prefetch_ahead<Format>(at, x1);
        const Floats x = load_table(o.row + at.index);
        const Floats d = kIsRms ? x : inside(at, sub(x, centre));
        const Floats g = scaled(at, load<Format>(at, dy));
        dd_sum = plus_products(dd_sum, d, d);
        gd_sum = plus_products(gd_sum, g, d);
        if constexpr (!kIsRms) {
          d_sum = hn::Add(d_sum, folded(d));
          g_sum = hn::Add(g_sum, folded(g));
        }
      });
      sums.dd += hn::ReduceSum(F32(), dd_sum);
      sums.gd += hn::ReduceSum(F32(), gd_sum);
      if constexpr (!kIsRms) {
        sums.d += hn::ReduceSum(F32(), d_sum);
        sums.g += hn::ReduceSum(F32(), g_sum);
      }
    }
    const double share = 1 / static_cast<double>(columns);
    return {sums.d * share, sums.dd * share, sums.g * share, sums.gd * share};
  }

  /// Brings the staged row's largest magnitude near 1, and returns the factor. It is rare.
  HWY_INLINE double rescale() const {
    float largest = 0;
    for (std::int64_t i = 0; i < columns; ++i) largest = std::max(largest, std::abs(o.row[i]));
    if (largest == 0 || !std::isfinite(largest)) return 1;
    const double factor = std::ldexp(1.0, -std::ilogb(largest));
    for (std::int64_t i = 0; i < columns; ++i) o.row[i] = static_cast<float>(o.row[i] * factor);
    return factor;
  }

  HWY_INLINE void run() const {
    float centre = stage();
    double factor = 1;
    Means m{};
    for (int attempt = 0;; ++attempt) {
      m = measure(centre);
      const bool in_range = m.dd < 1e30 && m.dd + o.epsilon > 1e-25;
      if (attempt == 2 || (in_range && m.d * m.d <= 0.5 * m.dd)) break;
      // The squares left float32's range, or the centre is further off than the row is wide.
      if (in_range || attempt > 0) {
        centre += static_cast<float>(m.d);
      } else {
        factor = rescale();
        centre = 0;
      }
    }
    const double inverse =
        1 / std::sqrt(std::max(m.dd - m.d * m.d, 0.0) + o.epsilon * factor * factor);
    const auto slope = static_cast<float>(inverse);
    const auto shift = static_cast<float>(-m.d * inverse);
    const auto outer = static_cast<float>(inverse * factor);
    const auto along = static_cast<float>(-(m.gd - m.d * m.g) * inverse * inverse * factor);
    const auto level = static_cast<float>(-m.g * inverse * factor);
    sweep(0, columns, [&](auto at) ONEPASS_LAMBDA {
      prefetch_ahead<Format>(at, dy);
      const Floats x = load_table(o.row + at.index);
      const Floats n = kIsRms ? mul(x, slope) : mul_add(sub(x, centre), slope, shift);
      const Floats incoming = load<Format>(at, dy);
      if (o.dgamma != nullptr) {
        store_table(mul_add(incoming, n, load_table(o.dgamma + at.index)), o.dgamma + at.index);
      }
      if (!kIsRms && o.dbeta != nullptr) add_to_table(incoming, o.dbeta + at.index);
      Floats result = mul_add(scaled(at, incoming), outer, mul_add(n, along, level));
      if (dsum.present()) result = add(result, load<Format>(at, dsum));
      if (o.dbias != nullptr) add_to_table(result, o.dbias + at.index);
      store<Format>(at, dx, result, false);
    });
  }

  const NormGradientOperands& o;
  std::int64_t columns;
  Operand dy, x1, x2, dsum, dx;
};

template <class Format, bool kIsRms>
HWY_NOINLINE void differentiate_rows(const NormGradientOperands& shared, Extent extent) {
  const NormGradientOperands o = shared;  // A copy, which no store can change.
  for (std::int64_t row = 0; row < extent.rows; ++row) {
    RowPass<Format, kIsRms>{o,
                            extent.columns,
                            o.dy.row(row),
                            o.x1.row(row),
                            o.x2.row(row),
                            o.dsum.row(row),
                            o.dx.row(row)}
        .run();
  }
}

void norm_gradient(const NormGradientOperands& o, Extent extent) {
  with_float32_or_mixed({o.dy.dtype, o.x1.dtype, o.x2.dtype, o.dsum.dtype, o.dx.dtype},
                        [&]<class Format>(Format) ONEPASS_LAMBDA {
                          o.is_rms ? differentiate_rows<Format, true>(o, extent)
                                   : differentiate_rows<Format, false>(o, extent);
                        });
}

}  // namespace
}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onepass::cpu {

void norm_gradient(const NormGradientOperands& operands, Extent extent) {
  ONEPASS_DISPATCH(norm_gradient)(operands, extent);
}

}  // namespace onepass::cpu
#endif
