// The kernels of the four row norms.

#include "cpu/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/norm.cc"
#include <hwy/foreach_target.h>

#include "cpu/row_terms-inl.h"
#include "cpu/statistics-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {
namespace {

template <class Form>
HWY_NOINLINE void measure_rows(Form form, const SumOperands& operands, bool centered, Extent extent,
                               RowPartial* partials) {
  for (std::int64_t row = 0; row < extent.rows; ++row) {
    const RowSum<Form, Phase::kMeasure> x(form, operands, extent, row);
    const auto keep = [&](auto at, Floats sum) ONEPASS_LAMBDA { x.keep(at, sum); };
    partials[row].moments =
        centered ? centered_moments(x, extent.columns, keep) : raw_moments(x, extent.columns, keep);
  }
}

template <class Form>
HWY_NOINLINE void normalize_rows(Form form, const NormOperands& operands, Extent extent,
                                 const RowState* states) {
  using Data = typename Form::Data;
  for (std::int64_t row = 0; row < extent.rows; ++row) {
    const RowSum<Form, Phase::kWrite> source(form, operands.x, extent, row);
    const RowAffine affine(form, operands.affine, row);
    const Operand y = operands.y.row(row);
    const Normalizer norm = states[row].norm;
    sweep(0, extent.columns, [&](auto at) ONEPASS_LAMBDA {
      const Floats x = source(at);
      source.keep(at, x);
      const Floats unit = normalized(form, x, norm);
      const Floats result = form.has(kBeta) ? mul_add(unit, affine.gamma(at), affine.beta(at))
                                            : mul(unit, affine.gamma(at));
      store<Data>(at, y, result, form.has(kStream));
    });
  }
}

void measure_moments(const SumOperands& x, bool centered, Extent extent, RowPartial* partials) {
  with_form<Variant<0>, Variant<kAdd, kSum>>(
      options_of(x, Phase::kMeasure), {x.x1.dtype, x.x2.dtype, x.sum.dtype}, {x.bias.dtype},
      [&](auto form) ONEPASS_LAMBDA { measure_rows(form, x, centered, extent, partials); });
}

void normalize(const NormOperands& operands, Extent extent, const RowState* states) {
  const auto& [x, affine, y] = operands;
  const Options options = options_of(x, Phase::kWrite) | options_of(affine) |
                          option_if(can_stream(y), kStream) |
                          (affine.beta.present() ? kMove : options_of(states, extent.rows));
  constexpr Options kLayer = kMove | kGamma | kBeta;
  constexpr Options kAfterAdd = kOffset | kStream | kBias | kSum;
  with_form<Variant<kGamma, kOffset | kStream>, Variant<kLayer, kStream>,
            Variant<kAdd | kGamma, kAfterAdd>, Variant<kAdd | kLayer, kAfterAdd & ~kOffset>>(
      options, {x.x1.dtype, x.x2.dtype, y.dtype},
      {x.bias.dtype, affine.gamma.dtype, affine.beta.dtype},
      [&](auto form) ONEPASS_LAMBDA { normalize_rows(form, operands, extent, states); });
}

}  // namespace
}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onepass::cpu {

void measure_moments(const SumOperands& x, bool centered, Extent extent, RowPartial* partials) {
  ONEPASS_DISPATCH(measure_moments)(x, centered, extent, partials);
}

void normalize(const NormOperands& operands, Extent extent, const RowState* states) {
  ONEPASS_DISPATCH(normalize)(operands, extent, states);
}

}  // namespace onepass::cpu
#endif
