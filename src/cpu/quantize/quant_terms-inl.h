// The options and terms that the quantization kernels share.

#if defined(ONEPASS_CPU_QUANT_TERMS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ONEPASS_CPU_QUANT_TERMS_INL_H_
#undef ONEPASS_CPU_QUANT_TERMS_INL_H_
#else
#define ONEPASS_CPU_QUANT_TERMS_INL_H_
#endif

#include <cstdint>

#include "cpu/quantize/quantize_kernels.h"
#include "cpu/rows/row_terms-inl.h"
#include "cpu/rows/totals-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {

inline constexpr Options kSmooth1 = kFirstFreeOption;
inline constexpr Options kSmooth2 = kFirstFreeOption << 1U;
inline constexpr Options kSecondBranch = kFirstFreeOption << 2U;
inline constexpr Options kOtherQuantized = kFirstFreeOption << 3U;  // not int8
inline constexpr Options kFloat32Y = kFirstFreeOption << 4U;
inline constexpr Options kStoredY = kFirstFreeOption << 5U;

/// The terms of one row, from x to the values that are quantized.
template <class Specialization, Phase kPhase>
struct QuantRow {
  HWY_INLINE QuantRow(Specialization row_form, const QuantOperands& operands, Extent extent,
                      std::int64_t row)
      : spec(row_form),
        x(spec, operands.x, extent, row),
        affine(spec, operands.affine, row),
        smooth1(operands.smooth[0].row(row)),
        smooth2(operands.smooth[1].row(row)) {}

  /// Without gamma there is no norm.
  template <class At>
  HWY_INLINE Floats y(At at, Floats sum, const Normalizer& norm) const {
    return spec.has(kGamma) ? mul(normalized(spec, sum, norm), affine.gamma(at)) : sum;
  }

  template <class At>
  HWY_INLINE Floats shifted(At at, Floats values) const {
    return spec.has(kBeta) ? add(values, affine.beta(at)) : values;
  }

  template <int kBranch, class At>
  HWY_INLINE Floats smoothed(At at, Floats values) const {
    if (!spec.has(kBranch == 0 ? kSmooth1 : kSmooth2)) return values;
    return mul(values,
               load<typename Specialization::Parameter>(at, kBranch == 0 ? smooth1 : smooth2));
  }

  template <class At>
  HWY_INLINE void raise_absmaxes(At at, Floats values, Ints& first, Ints& second) const {
    if (spec.has(kSecondBranch)) second = raise_absmax(at, second, smoothed<1>(at, values));
    first = raise_absmax(at, first, smoothed<0>(at, values));
  }

  Specialization spec;
  RowSum<Specialization, kPhase> x;
  RowAffine<Specialization> affine;
  Operand smooth1;
  Operand smooth2;
};

/// Adds the options of the inputs to `options`.
template <class... Variants, class Body>
HWY_INLINE void specialize_quantizer(const QuantOperands& operands, Phase phase, Options options,
                                     const Body& body) {
  const auto& [smooth1, smooth2] = operands.smooth;
  options |= options_of(operands.x, phase) | options_of(operands.affine) |
             option_if(smooth1.present(), kSmooth1) | option_if(smooth2.present(), kSmooth2) |
             option_if(operands.quantized[1].present(), kSecondBranch);
  specialize<Variants...>(
      options, {operands.x.x1.dtype, operands.x.x2.dtype},
      {operands.affine.gamma.dtype, operands.affine.beta.dtype, smooth1.dtype, smooth2.dtype},
      body);
}

}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
