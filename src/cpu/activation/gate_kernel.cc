// The kernel of the gated activations, which also finishes the tiles of a product.

#include "cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/activation/gate_kernel.cc"
#include <hwy/foreach_target.h>

#include "cpu/activation/gate_kernels.h"
#include "cpu/simd/activations-inl.h"
#include "cpu/simd/specialize-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {
namespace {

constexpr Options kGateBias = 1U << 0U;
constexpr Options kUpBias = 1U << 1U;
constexpr Options kStream = 1U << 2U;
constexpr Options kUp = 1U << 3U;
constexpr Options kResidual = 1U << 4U;
constexpr Options kPrefetch = 1U << 5U;

template <Activation kActivation, class Specialization>
HWY_NOINLINE void gate_rows(Specialization spec, const GateOperands& shared, Extent extent) {
  using Data = typename Specialization::Data;
  const GateOperands operands = shared;  // A copy, which no store can change.
  sweep_tile(extent, [&](std::int64_t row, auto positions) ONEPASS_LAMBDA {
    const Operand gate = operands.gate.row(row);
    const Operand gate_bias = operands.gate_bias.row(row);
    const Operand up = operands.up.row(row);
    const Operand up_bias = operands.up_bias.row(row);
    const Operand residual = operands.residual.row(row);
    const Operand y = operands.y.row(row);
    sweep(positions, [&](auto at) ONEPASS_LAMBDA {
      const auto biased = [&](const Operand& x, const Operand& bias,
                              Options option) ONEPASS_LAMBDA {
        if (spec.has(kPrefetch)) prefetch_ahead<Data>(at, x);
        const Floats values = load<Data>(at, x);
        return spec.has(option) ? add(values, load<typename Specialization::Parameter>(at, bias))
                                : values;
      };
      Floats result = activate<kActivation, kDegreeFor<Data>>(biased(gate, gate_bias, kGateBias));
      if (spec.has(kUp)) result = mul(result, biased(up, up_bias, kUpBias));
      if (spec.has(kResidual)) result = add(result, load<Data>(at, residual));
      store<Data>(at, y, result, spec.has(kStream));
    });
  });
}

HWY_INLINE Options options_of(const GateOperands& operands) {
  return option_if(operands.gate_bias.present(), kGateBias) |
         option_if(operands.up_bias.present(), kUpBias) | option_if(operands.up.present(), kUp) |
         option_if(operands.residual.present(), kResidual) |
         option_if(can_stream(operands.y), kStream);
}

void gate(const GateOperands& operands, Extent extent) {
  using enum Activation;
  using Gated = Variant<kUp | kPrefetch, kGateBias | kUpBias | kStream>;
  specialize<>(
      options_of(operands), {operands.gate.dtype, operands.up.dtype},
      {operands.gate_bias.dtype, operands.up_bias.dtype}, [&]<class Any>(Any any) ONEPASS_LAMBDA {
        const Specialization<Gated, typename Any::Data, typename Any::Parameter> spec{any.options};
        with_activation<kGeluTanh, kGelu, kSilu, kRelu, kSigmoid, kQuickGelu>(
            operands.activation, [&](auto activation) ONEPASS_LAMBDA {
              gate_rows<activation()>(spec, operands, extent);
            });
      });
}

void epilogue(const GateOperands& operands, Extent extent) {
  using enum Activation;
  using Plain = Specialization<Variant<0, kUp | kResidual>, Float32, Float32>;
  using General = Specialization<Variant<0, kUp | kResidual | kGateBias | kUpBias>, Mixed, Mixed>;
  const Options options = options_of(operands);
  const DType type = common_type(
      {operands.gate.dtype, operands.up.dtype, operands.residual.dtype, operands.y.dtype},
      DType::kNone);
  with_activation<kNone, kGeluTanh, kGelu, kSilu, kRelu, kSigmoid, kQuickGelu>(
      operands.activation, [&](auto activation) ONEPASS_LAMBDA {
        if (type == DType::kFloat32 && (options & (kGateBias | kUpBias)) == 0) {
          gate_rows<activation()>(Plain{options}, operands, extent);
        } else {
          gate_rows<activation()>(General{options}, operands, extent);
        }
      });
}

}  // namespace
}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onepass::cpu {

void gate(const GateOperands& operands, Extent extent) { ONEPASS_DISPATCH(gate)(operands, extent); }

void epilogue(const GateOperands& operands, Extent extent) {
  ONEPASS_DISPATCH(epilogue)(operands, extent);
}

}  // namespace onepass::cpu
#endif
