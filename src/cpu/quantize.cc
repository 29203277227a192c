// The kernels of add_rms_norm_dynamic_quant and dynamic_quant.

#include "cpu/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/quantize.cc"
#include <hwy/foreach_target.h>

#include "cpu/codes-inl.h"
#include "cpu/row_terms-inl.h"
#include "cpu/statistics-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {
namespace {

/// The terms of one row, from x to the values that are quantized.
template <class Format>
struct QuantRow {
  HWY_INLINE QuantRow(const QuantOperands& operands, std::int64_t row)
      : x(operands.x, row),
        gamma(operands.gamma, operands.gamma_offset, row),
        beta(operands.beta.row(row)),
        smooth1(operands.smooth[0].row(row)),
        smooth2(operands.smooth[1].row(row)),
        two_branches(operands.codes[1]) {}

  template <class At>
  HWY_INLINE Floats shifted(At at, Floats y) const {
    return beta ? add(y, load_parameter<Format>(at, beta)) : y;
  }

  template <class At>
  static HWY_INLINE Floats smoothed(At at, Floats y, const Operand& smooth) {
    return smooth ? mul(y, load_parameter<Format>(at, smooth)) : y;
  }

  template <class At>
  HWY_INLINE void raise_peaks(At at, Floats y, Ints& first, Ints& second) const {
    first = raise_peak(first, smoothed(at, y, smooth1));
    if (two_branches) second = raise_peak(second, smoothed(at, y, smooth2));
  }

  RowSum<Format> x;
  RowGamma<Format> gamma;
  Operand beta;
  Operand smooth1;
  Operand smooth2;
  bool two_branches;
};

template <class Format>
HWY_NOINLINE void measure_both(const QuantOperands& operands, Extent extent, RowPartial* partials) {
  for (std::int64_t row = 0; row < extent.rows; ++row) {
    const QuantRow<Format> terms(operands, row);
    Ints first = ints(0);
    Ints second = ints(0);
    partials[row].moments =
        raw_moments(terms.x, extent.columns, [&](auto at, Floats x) ONEPASS_LAMBDA {
          terms.raise_peaks(at, mul(x, terms.gamma(at)), first, second);
        });
    partials[row].peaks = {peak_of(first), peak_of(second)};
  }
}

template <class Format>
HWY_NOINLINE void measure_row_peaks(const QuantOperands& operands, Extent extent,
                                    const RowState* states, RowPartial* partials) {
  for (std::int64_t row = 0; row < extent.rows; ++row) {
    if (states[row].complete) continue;
    const QuantRow<Format> terms(operands, row);
    const Normalize normalized(states[row].norm);
    Ints first = ints(0);
    Ints second = ints(0);
    sweep(0, extent.columns, [&](auto at) ONEPASS_LAMBDA {
      const Floats y = mul(normalized(terms.x(at)), terms.gamma(at));
      terms.raise_peaks(at, terms.shifted(at, y), first, second);
    });
    partials[row].peaks = {peak_of(first), peak_of(second)};
  }
}

/// int8 has a copy of its own, which keeps the other encoders' constants out of its registers.
template <class Format, bool kInt8>
HWY_NOINLINE void quantize_rows(const QuantOperands& operands, Extent extent,
                                const RowState* states) {
  const QuantType type = kInt8 ? QuantType::kInt8 : operands.type;
  for (std::int64_t row = 0; row < extent.rows; ++row) {
    const QuantRow<Format> terms(operands, row);
    const Normalize normalized(states[row].norm);
    const std::array<float, 2> multipliers = states[row].multipliers;
    const Operand codes1 = output_row(operands.codes[0], row);
    const Operand codes2 = output_row(operands.codes[1], row);
    const Operand y_float32 = output_row(operands.y_float32, row);
    const Operand y_stored = output_row(operands.y, row);
    const Operand sum = output_row(operands.sum, row);
    sweep(0, extent.columns, [&](auto at) ONEPASS_LAMBDA {
      terms.x.prefetch(at);
      const Floats x = terms.x(at);
      const Floats y = mul(normalized(x), terms.gamma(at));
      const Floats shifted = terms.shifted(at, y);
      store_codes(at, codes1, type,
                  encode(type, terms.smoothed(at, shifted, terms.smooth1), multipliers[0]));
      if (codes2) {
        store_codes(at, codes2, type,
                    encode(type, terms.smoothed(at, shifted, terms.smooth2), multipliers[1]));
      }
      // Last, since each of these may be one of the inputs.
      if (y_float32) store<Float32>(at, y_float32, y);
      if (y_stored) store<Format>(at, y_stored, y);
      if (sum) store<Format>(at, sum, x);
    });
  }
}

/// Rows without a multiplier hold zeros or NaNs, whose codes are defined to be 0.
void clear_unscaled_rows(const QuantOperands& operands, Extent extent, const RowState* states) {
  const std::int64_t size = extent.columns / (operands.type == QuantType::kInt4 ? 2 : 1);
  for (std::size_t branch = 0; branch < 2 && operands.codes[branch]; ++branch) {
    for (std::int64_t row = 0; row < extent.rows; ++row) {
      if (states[row].multipliers[branch] != 0) continue;
      fence_streams();
      std::memset(operands.codes[branch].row(row).data, 0, static_cast<std::size_t>(size));
    }
  }
}

template <class Body>
HWY_INLINE void with_format_of(const QuantOperands& operands, const Body& body) {
  with_format(operands.x.x1.dtype, {operands.x.x2.dtype},
              {operands.gamma.dtype, operands.beta.dtype, operands.smooth[0].dtype,
               operands.smooth[1].dtype},
              body);
}

void measure_squares_and_peaks(const QuantOperands& operands, Extent extent, RowPartial* partials) {
  with_format_of(operands, [&]<class Format>(Format) ONEPASS_LAMBDA {
    measure_both<Format>(operands, extent, partials);
  });
}

void measure_peaks(const QuantOperands& operands, Extent extent, const RowState* states,
                   RowPartial* partials) {
  with_format_of(operands, [&]<class Format>(Format) ONEPASS_LAMBDA {
    measure_row_peaks<Format>(operands, extent, states, partials);
  });
}

void quantize(const QuantOperands& operands, Extent extent, const RowState* states) {
  with_format_of(operands, [&]<class Format>(Format) ONEPASS_LAMBDA {
    if (operands.type == QuantType::kInt8) {
      quantize_rows<Format, true>(operands, extent, states);
    } else {
      quantize_rows<Format, false>(operands, extent, states);
    }
  });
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
