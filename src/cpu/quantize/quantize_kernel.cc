// The kernel that writes the results of add_rms_norm_dynamic_quant and dynamic_quant.

#include "cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/quantize/quantize_kernel.cc"
#include <hwy/foreach_target.h>

#include <utility>

#include "cpu/quantize/quant_terms-inl.h"
#include "cpu/simd/encoders-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {
namespace {

template <class Specialization>
HWY_NOINLINE void quantize_rows(Specialization spec, const QuantOperands& shared, Extent extent,
                                RowStates states) {
  using Data = typename Specialization::Data;
  const QuantOperands operands = shared;  // A copy, which no store can change.
  const QuantType type = spec.has(kOtherQuantized) ? operands.type : QuantType::kInt8;
  sweep_tile_with_pairs(extent, [&](std::int64_t row, auto positions) ONEPASS_LAMBDA {
    const QuantRow<Specialization, Phase::kWrite> terms(spec, operands, extent, row);
    const Normalizer norm = states.norm(row);
    const float first = states.at(RowStates::kMultiplier, row);
    const float second = states.at(RowStates::kSecondMultiplier, row);
    std::byte* const quantized1 = operands.quantized[0].row(row).data;
    std::byte* const quantized2 = operands.quantized[1].row(row).data;
    const Operand y_float32 = operands.y_float32.row(row);
    const Operand y_stored = operands.y.row(row);
    sweep(positions, [&](auto at) ONEPASS_LAMBDA {
      const Floats x = terms.x(at);
      terms.x.keep(at, x);
      const Floats y = terms.y(at, x, norm);
      // Only the largest output streams: one stream a sweep.
      bool stream = spec.has(kStream);
      if (spec.has(kFloat32Y)) store<Float32>(at, y_float32, y, std::exchange(stream, false));
      if (spec.has(kStoredY)) store<Data>(at, y_stored, y, std::exchange(stream, false));
      const Floats shifted = terms.shifted(at, y);
      store_quantized(
          at, quantized1, type,
          encode(quantized_tag(at), type, terms.template smoothed<0>(at, shifted), first), stream);
      if (spec.has(kSecondBranch)) {
        store_quantized(
            at, quantized2, type,
            encode(quantized_tag(at), type, terms.template smoothed<1>(at, shifted), second),
            false);
      }
    });
  });
}

/// Rows without a multiplier hold zeros or NaNs, whose quantized values are defined to be 0.
void clear_unscaled_rows(const QuantOperands& operands, Extent extent, RowStates states) {
  const std::int64_t size = extent.columns / (operands.type == QuantType::kInt4 ? 2 : 1);
  for (std::size_t branch = 0; branch < 2 && operands.quantized[branch].present(); ++branch) {
    for (std::int64_t row = 0; row < extent.rows; ++row) {
      if (states.at(RowStates::kMultiplier + static_cast<int>(branch), row) != 0) continue;
      fence_streams();
      std::memset(operands.quantized[branch].row(row).data, 0, static_cast<std::size_t>(size));
    }
  }
}

void quantize(const QuantOperands& operands, Extent extent, RowStates states) {
  const Operand& largest = operands.y_float32.present() ? operands.y_float32
                           : operands.y.present()       ? operands.y
                                                        : operands.quantized[0];
  const Options options = options_of(states, extent.rows) |
                          option_if(operands.type != QuantType::kInt8, kOtherQuantized) |
                          option_if(can_stream(largest), kStream) |
                          option_if(operands.y_float32.present(), kFloat32Y) |
                          option_if(operands.y.present(), kStoredY);
  constexpr Options kPlain = kSmooth1 | kStream;
  specialize_quantizer<Variant<0, kPlain>, Variant<kAdd | kGamma, kPlain | kSum>,
                       Variant<kAdd | kGamma | kOtherQuantized, kPlain | kSum>,
                       Variant<kGamma, ~(kOtherQuantized | kGamma | kMove)>>(
      operands, Phase::kWrite, options,
      [&](auto spec) ONEPASS_LAMBDA { quantize_rows(spec, operands, extent, states); });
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
