// The kernel that writes the results of add_rms_norm_dynamic_quant and dynamic_quant.

#include "cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/quantize/quantize_kernel.cc"
#include <hwy/foreach_target.h>

#include <utility>

#include "cpu/quantize/quant_terms-inl.h"
#include "cpu/simd/codes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {
namespace {

template <class Form>
HWY_NOINLINE void quantize_rows(Form form, const QuantOperands& shared, Extent extent,
                                RowStates states) {
  using Data = typename Form::Data;
  const QuantOperands operands = shared;  // A copy, which no store can change.
  const QuantType type = form.has(kOtherCodes) ? operands.type : QuantType::kInt8;
  sweep_tile(extent, [&](std::int64_t row, auto positions) ONEPASS_LAMBDA {
    const QuantRow<Form, Phase::kWrite> terms(form, operands, extent, row);
    const Normalizer norm = states.norm(row);
    const float first = states.at(RowStates::kMultiplier, row);
    const float second = states.at(RowStates::kSecondMultiplier, row);
    std::byte* const codes1 = operands.codes[0].row(row).data;
    std::byte* const codes2 = operands.codes[1].row(row).data;
    const Operand y_float32 = operands.y_float32.row(row);
    const Operand y_stored = operands.y.row(row);
    sweep(positions, [&](auto at) ONEPASS_LAMBDA {
      const Floats x = terms.x(at);
      terms.x.keep(at, x);
      const Floats y = terms.y(at, x, norm);
      // Only the largest output streams: one stream a sweep.
      bool stream = form.has(kStream);
      if (form.has(kFloat32Y)) store<Float32>(at, y_float32, y, std::exchange(stream, false));
      if (form.has(kStoredY)) store<Data>(at, y_stored, y, std::exchange(stream, false));
      const Floats shifted = terms.shifted(at, y);
      store_codes(at, codes1, type,
                  encode(code_tag(at), type, terms.template smoothed<0>(at, shifted), first),
                  stream);
      if (form.has(kSecondBranch)) {
        store_codes(at, codes2, type,
                    encode(code_tag(at), type, terms.template smoothed<1>(at, shifted), second),
                    false);
      }
    });
  });
}

/// Rows without a multiplier hold zeros or NaNs, whose codes are defined to be 0.
void clear_unscaled_rows(const QuantOperands& operands, Extent extent, RowStates states) {
  const std::int64_t size = extent.columns / (operands.type == QuantType::kInt4 ? 2 : 1);
  for (std::size_t branch = 0; branch < 2 && operands.codes[branch].present(); ++branch) {
    for (std::int64_t row = 0; row < extent.rows; ++row) {
      if (states.at(RowStates::kMultiplier + static_cast<int>(branch), row) != 0) continue;
      fence_streams();
      std::memset(operands.codes[branch].row(row).data, 0, static_cast<std::size_t>(size));
    }
  }
}

void quantize(const QuantOperands& operands, Extent extent, RowStates states) {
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

void quantize(const QuantOperands& operands, Extent extent, RowStates states) {
  ONEPASS_DISPATCH(quantize)(operands, extent, states);
}

}  // namespace onepass::cpu
#endif
