// The kernels of add_rms_norm_dynamic_quant and dynamic_quant.

#include "cpu/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/quantize.cc"
#include <hwy/foreach_target.h>

#include <utility>

#include "cpu/codes-inl.h"
#include "cpu/row_terms-inl.h"
#include "cpu/statistics-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {
namespace {

constexpr Options kSmooth1 = kFirstFreeOption;
constexpr Options kSmooth2 = kFirstFreeOption << 1U;
constexpr Options kSecondBranch = kFirstFreeOption << 2U;
constexpr Options kOtherCodes = kFirstFreeOption << 3U;  // not int8
constexpr Options kFloat32Y = kFirstFreeOption << 4U;
constexpr Options kStoredY = kFirstFreeOption << 5U;

/// The terms of one row, from x to the values that are quantized.
template <class Form, Phase kPhase>
struct QuantRow {
  HWY_INLINE QuantRow(Form row_form, const QuantOperands& operands, Extent extent, std::int64_t row)
      : form(row_form),
        x(form, operands.x, extent, row),
        affine(form, operands.affine, row),
        smooth1(operands.smooth[0].row(row)),
        smooth2(operands.smooth[1].row(row)) {}

  /// Without gamma there is no norm.
  template <class At>
  HWY_INLINE Floats y(At at, Floats sum, const Normalizer& norm) const {
    return form.has(kGamma) ? mul(normalized(form, sum, norm), affine.gamma(at)) : sum;
  }

  template <class At>
  HWY_INLINE Floats shifted(At at, Floats values) const {
    return form.has(kBeta) ? add(values, affine.beta(at)) : values;
  }

  template <int kBranch, class At>
  HWY_INLINE Floats smoothed(At at, Floats values) const {
    if (!form.has(kBranch == 0 ? kSmooth1 : kSmooth2)) return values;
    return mul(values, load<typename Form::Parameter>(at, kBranch == 0 ? smooth1 : smooth2));
  }

  template <class At>
  HWY_INLINE void raise_peaks(At at, Floats values, Ints& first, Ints& second) const {
    if (form.has(kSecondBranch)) second = raise_peak(second, smoothed<1>(at, values));
    first = raise_peak(first, smoothed<0>(at, values));
  }

  Form form;
  RowSum<Form, kPhase> x;
  RowAffine<Form> affine;
  Operand smooth1;
  Operand smooth2;
};

template <class Form>
HWY_NOINLINE void measure_both(Form form, const QuantOperands& operands, Extent extent,
                               RowPartial* partials) {
  for (std::int64_t row = 0; row < extent.rows; ++row) {
    const QuantRow<Form, Phase::kMeasure> terms(form, operands, extent, row);
    Ints first = ints(0);
    Ints second = ints(0);
    partials[row].moments =
        raw_moments(terms.x, extent.columns, [&](auto at, Floats x) ONEPASS_LAMBDA {
          terms.x.keep(at, x);
          terms.raise_peaks(at, mul(x, terms.affine.gamma(at)), first, second);
        });
    partials[row].peaks = {peak_of(first), peak_of(second)};
  }
}

template <class Form>
HWY_NOINLINE void measure_row_peaks(Form form, const QuantOperands& operands, Extent extent,
                                    const RowState* states, RowPartial* partials) {
  for (std::int64_t row = 0; row < extent.rows; ++row) {
    if (states[row].complete) continue;
    const QuantRow<Form, Phase::kMeasure> terms(form, operands, extent, row);
    const Normalizer norm = states[row].norm;
    Ints first = ints(0);
    Ints second = ints(0);
    sweep(0, extent.columns, [&](auto at) ONEPASS_LAMBDA {
      terms.raise_peaks(at, terms.shifted(at, terms.y(at, terms.x(at), norm)), first, second);
    });
    partials[row].peaks = {peak_of(first), peak_of(second)};
  }
}

template <class Form>
HWY_NOINLINE void quantize_rows(Form form, const QuantOperands& operands, Extent extent,
                                const RowState* states) {
  using Data = typename Form::Data;
  const QuantType type = form.has(kOtherCodes) ? operands.type : QuantType::kInt8;
  for (std::int64_t row = 0; row < extent.rows; ++row) {
    const QuantRow<Form, Phase::kWrite> terms(form, operands, extent, row);
    const Normalizer norm = states[row].norm;
    const auto [first, second] = states[row].multipliers;
    std::byte* const codes1 = operands.codes[0].row(row).data;
    std::byte* const codes2 = operands.codes[1].row(row).data;
    const Operand y_float32 = operands.y_float32.row(row);
    const Operand y_stored = operands.y.row(row);
    sweep(
        0, extent.columns, [&, multiplier1 = first, multiplier2 = second](auto at) ONEPASS_LAMBDA {
          const Floats x = terms.x(at);
          terms.x.keep(at, x);
          const Floats y = terms.y(at, x, norm);
          // Only the largest output streams: one stream a sweep.
          bool stream = form.has(kStream);
          if (form.has(kFloat32Y)) store<Float32>(at, y_float32, y, std::exchange(stream, false));
          if (form.has(kStoredY)) store<Data>(at, y_stored, y, std::exchange(stream, false));
          const Floats shifted = terms.shifted(at, y);
          store_codes(at, codes1, type,
                      encode(type, terms.template smoothed<0>(at, shifted), multiplier1), stream);
          if (form.has(kSecondBranch)) {
            store_codes(at, codes2, type,
                        encode(type, terms.template smoothed<1>(at, shifted), multiplier2), false);
          }
        });
  }
}

/// Rows without a multiplier hold zeros or NaNs, whose codes are defined to be 0.
void clear_unscaled_rows(const QuantOperands& operands, Extent extent, const RowState* states) {
  const std::int64_t size = extent.columns / (operands.type == QuantType::kInt4 ? 2 : 1);
  for (std::size_t branch = 0; branch < 2 && operands.codes[branch].present(); ++branch) {
    for (std::int64_t row = 0; row < extent.rows; ++row) {
      if (states[row].multipliers[branch] != 0) continue;
      fence_streams();
      std::memset(operands.codes[branch].row(row).data, 0, static_cast<std::size_t>(size));
    }
  }
}

/// Adds the options of the inputs to `options`.
template <class... Variants, class Body>
HWY_INLINE void with_quant_form(const QuantOperands& operands, Phase phase, Options options,
                                const Body& body) {
  const auto& [smooth1, smooth2] = operands.smooth;
  options |= options_of(operands.x, phase) | options_of(operands.affine) |
             option_if(smooth1.present(), kSmooth1) | option_if(smooth2.present(), kSmooth2) |
             option_if(operands.codes[1].present(), kSecondBranch);
  with_form<Variants...>(
      options, {operands.x.x1.dtype, operands.x.x2.dtype},
      {operands.affine.gamma.dtype, operands.affine.beta.dtype, smooth1.dtype, smooth2.dtype},
      body);
}

void measure_squares_and_peaks(const QuantOperands& operands, Extent extent, RowPartial* partials) {
  with_quant_form<Variant<kAdd | kGamma, kSmooth1 | kSum>>(
      operands, Phase::kMeasure, 0,
      [&](auto form) ONEPASS_LAMBDA { measure_both(form, operands, extent, partials); });
}

void measure_peaks(const QuantOperands& operands, Extent extent, const RowState* states,
                   RowPartial* partials) {
  with_quant_form<Variant<0, kSmooth1>>(
      operands, Phase::kMeasure, options_of(states, extent.rows), [&](auto form) ONEPASS_LAMBDA {
        measure_row_peaks(form, operands, extent, states, partials);
      });
}

void quantize(const QuantOperands& operands, Extent extent, const RowState* states) {
  const Operand& largest = operands.y_float32.present() ? operands.y_float32
                           : operands.y.present()       ? operands.y
                                                        : operands.codes[0];
  const Options options =
      options_of(states, extent.rows) | option_if(operands.type != QuantType::kInt8, kOtherCodes) |
      option_if(can_stream(largest), kStream) | option_if(operands.y_float32.present(), kFloat32Y) |
      option_if(operands.y.present(), kStoredY);
  constexpr Options kPlain = kSmooth1 | kStream;
  with_quant_form<Variant<0, kPlain>, Variant<kAdd | kGamma, kPlain | kSum>,
                  Variant<kGamma, ~(kOtherCodes | kGamma | kMove)>>(
      operands, Phase::kWrite, options,
      [&](auto form) ONEPASS_LAMBDA { quantize_rows(form, operands, extent, states); });
  clear_unscaled_rows(operands, extent, states);
}

}  // namespace
}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onepass::cpu {

void measure_squares_and_peaks(const QuantOperands& operands, Extent extent, RowPartial* partials) {
  ONEPASS_DISPATCH(measure_squares_and_peaks)(operands, extent, partials);
}

void measure_peaks(const QuantOperands& operands, Extent extent, const RowState* states,
                   RowPartial* partials) {
  ONEPASS_DISPATCH(measure_peaks)(operands, extent, states, partials);
}

void quantize(const QuantOperands& operands, Extent extent, const RowState* states) {
  ONEPASS_DISPATCH(quantize)(operands, extent, states);
}

}  // namespace onepass::cpu
#endif
