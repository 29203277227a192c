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

template <class Format>
HWY_NOINLINE void measure_rows(const SumOperands& operands, bool centered, Extent extent,
                               RowPartial* partials) {
  for (std::int64_t row = 0; row < extent.rows; ++row) {
    const RowSum<Format> x(operands, row);
    partials[row].moments =
        centered ? centered_moments(x, extent.columns)
                 : raw_moments(x, extent.columns, [](auto, Floats) ONEPASS_LAMBDA {});
  }
}

template <class Format>
HWY_NOINLINE void normalize_rows(const NormOperands& operands, Extent extent,
                                 const RowState* states) {
  for (std::int64_t row = 0; row < extent.rows; ++row) {
    const RowSum<Format> source(operands.x, row);
    const RowGamma<Format> gamma(operands.gamma, operands.gamma_offset, row);
    const Operand beta = operands.beta.row(row);
    const Operand y = output_row(operands.y, row);
    const Operand sum = output_row(operands.sum, row);
    const Normalize normalized(states[row].norm);
    sweep(0, extent.columns, [&](auto at) ONEPASS_LAMBDA {
      source.prefetch(at);
      const Floats x = source(at);
      const Floats result =
          beta ? mul_add(normalized(x), gamma(at), load_parameter<Format>(at, beta))
               : mul(normalized(x), gamma(at));
      store<Format>(at, y, result);
      if (sum) store<Format>(at, sum, x);
    });
  }
}

void measure_moments(const SumOperands& x, bool centered, Extent extent, RowPartial* partials) {
  with_format(x.x1.dtype, {x.x2.dtype}, {x.bias.dtype}, [&]<class Format>(Format) ONEPASS_LAMBDA {
    measure_rows<Format>(x, centered, extent, partials);
  });
}

void normalize(const NormOperands& operands, Extent extent, const RowState* states) {
  const SumOperands& x = operands.x;
  with_format(operands.y.dtype, {x.x1.dtype, x.x2.dtype},
              {x.bias.dtype, operands.gamma.dtype, operands.beta.dtype},
              [&]<class Format>(Format)
                  ONEPASS_LAMBDA { normalize_rows<Format>(operands, extent, states); });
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
