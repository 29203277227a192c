// The options and terms that the norm and quantization kernels share.

#if defined(ONEPASS_CPU_ROW_TERMS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ONEPASS_CPU_ROW_TERMS_INL_H_
#undef ONEPASS_CPU_ROW_TERMS_INL_H_
#else
#define ONEPASS_CPU_ROW_TERMS_INL_H_
#endif

#include <cstdint>

#include "cpu/rows/row_kernels.h"
#include "cpu/rows/totals-inl.h"
#include "cpu/simd/specialize-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {

inline constexpr Options kAdd = 1U << 0U;
inline constexpr Options kBias = 1U << 1U;
inline constexpr Options kMove = 1U << 2U;  ///< some row has a mean, a shift or a prescale
inline constexpr Options kGamma = 1U << 3U;
inline constexpr Options kOffset = 1U << 4U;
inline constexpr Options kBeta = 1U << 5U;
inline constexpr Options kSum = 1U << 6U;
inline constexpr Options kStream = 1U << 7U;
inline constexpr Options kRowBias = 1U << 8U;
inline constexpr Options kFirstFreeOption = 1U << 9U;

enum class Phase : std::uint8_t { kMeasure, kWrite };

/// A sum that streams does so in the first phase, and the other outputs in the second: two streams
/// in one sweep are up to three times as slow, depending on their addresses.
HWY_INLINE Options options_of(const SumOperands& x, Phase phase) {
  return option_if(x.x2.present(), kAdd) | option_if(x.bias.present(), kBias) |
         option_if(x.row_bias != nullptr, kRowBias) |
         option_if(x.sum.present() && can_stream(x.sum) == (phase == Phase::kMeasure), kSum);
}

HWY_INLINE Options options_of(const AffineOperands& affine) {
  return option_if(affine.gamma.present(), kGamma) | option_if(affine.gamma_offset != 0, kOffset) |
         option_if(affine.beta.present(), kBeta);
}

HWY_INLINE Options options_of(RowStates states, std::int64_t rows) {
  for (std::int64_t row = 0; row < rows; row += lanes()) {
    // Lanes past the last row lie in the next table, or were never set; they are masked off.
    const auto differs = [&](int field, float value) ONEPASS_LAMBDA {
      return hn::Ne(hn::LoadU(F32(), &states.at(field, row)), hn::Set(F32(), value));
    };
    const auto moves = hn::Or(hn::Or(differs(RowStates::kMean, 0), differs(RowStates::kShift, 0)),
                              differs(RowStates::kPrescale, 1));
    if (!hn::AllFalse(F32(), hn::And(moves, rows_from(row, rows)))) return kMove;
  }
  return 0;
}

/// One row of x1 + x2 + bias, in float32. Later sweeps add again from the cache, which costs about
/// as much as keeping the sum would, and needs no scratch. Reading also prefetches the next tile
/// in order: its first half while this one is measured, and the rest while it is written.
template <class Specialization, Phase kPhase>
class RowSum {
 public:
  HWY_INLINE RowSum(Specialization spec, const SumOperands& x, Extent extent, std::int64_t row)
      : spec_(spec),
        x1_(x.x1.row(row)),
        x2_(x.x2.row(row)),
        bias_(x.bias.row(row)),
        sum_(x.sum.row(row)),
        row_bias_(spec.has(kRowBias) ? x.row_bias[row] : 0),
        fetched_(((kPhase == Phase::kWrite ? extent.rows : 0) - row) * (extent.columns / 2)) {}

  template <class At>
  HWY_INLINE Floats operator()(At at) const {
    const auto term = [&](const Operand& operand) ONEPASS_LAMBDA {
      prefetch_ahead<typename Specialization::Data, 2>(at, operand, fetched_);
      return load<typename Specialization::Data>(at, operand);
    };
    Floats sum = term(x1_);
    if (spec_.has(kAdd)) sum = add(sum, term(x2_));
    if (spec_.has(kBias)) sum = add(sum, load<typename Specialization::Parameter>(at, bias_));
    if (spec_.has(kRowBias)) sum = add(sum, row_bias_);
    return sum;
  }

  /// Writes the sum, if that falls to this phase.
  template <class At>
  HWY_INLINE void keep(At at, Floats sum) const {
    if (spec_.has(kSum))
      store<typename Specialization::Data>(at, sum_, sum, kPhase == Phase::kMeasure);
  }

 private:
  Specialization spec_;
  Operand x1_;
  Operand x2_;
  Operand bias_;
  Operand sum_;
  float row_bias_;
  std::int64_t fetched_;
};

/// One row of gamma + offset, where an absent gamma is 1, and of beta.
template <class Specialization>
class RowAffine {
 public:
  HWY_INLINE RowAffine(Specialization spec, const AffineOperands& affine, std::int64_t row)
      : spec_(spec),
        gamma_(affine.gamma.row(row)),
        beta_(affine.beta.row(row)),
        offset_(affine.gamma_offset) {}

  template <class At>
  HWY_INLINE Floats gamma(At at) const {
    const Floats gamma =
        spec_.has(kGamma) ? load<typename Specialization::Parameter>(at, gamma_) : splat(1);
    return spec_.has(kOffset) ? add(gamma, offset_) : gamma;
  }

  template <class At>
  HWY_INLINE Floats beta(At at) const {
    return load<typename Specialization::Parameter>(at, beta_);
  }

 private:
  Specialization spec_;
  Operand gamma_;
  Operand beta_;
  float offset_;
};

/// Pass a local copy of the Normalizer, so that it stays in registers across stores.
template <class Specialization>
HWY_INLINE Floats normalized(Specialization spec, Floats x, const Normalizer& norm) {
  if (!spec.has(kMove)) return mul(x, norm.gain);
  return mul_add(mul_sub(x, norm.prescale, norm.mean), norm.gain, norm.shift);
}

}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
