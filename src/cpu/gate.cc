// The kernel of the gated activations.

#include "cpu/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/gate.cc"
#include <hwy/foreach_target.h>

#include "cpu/activations-inl.h"
#include "cpu/forms-inl.h"
#include "cpu/row_kernels.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {
namespace {

constexpr Options kGateBias = 1U << 0U;
constexpr Options kUpBias = 1U << 1U;
constexpr Options kStream = 1U << 2U;

template <Activation kActivation, class Form>
HWY_NOINLINE void gate_rows(Form form, const GateOperands& shared, Extent extent) {
  using Data = typename Form::Data;
  const GateOperands operands = shared;  // A copy, which no store can change.
  sweep_tile(extent, [&](std::int64_t row, auto positions) ONEPASS_LAMBDA {
    const Operand gate = operands.gate.row(row);
    const Operand gate_bias = operands.gate_bias.row(row);
    const Operand up = operands.up.row(row);
    const Operand up_bias = operands.up_bias.row(row);
    const Operand y = operands.y.row(row);
    sweep(positions, [&](auto at) ONEPASS_LAMBDA {
      const auto biased = [&](const Operand& x, const Operand& bias,
                              Options option) ONEPASS_LAMBDA {
        prefetch_ahead<Data>(at, x);
        const Floats values = load<Data>(at, x);
        return form.has(option) ? add(values, load<typename Form::Parameter>(at, bias)) : values;
      };
      const Floats active =
          activate<kActivation, kDegreeFor<Data>>(biased(gate, gate_bias, kGateBias));
      store<Data>(at, y, mul(active, biased(up, up_bias, kUpBias)), form.has(kStream));
    });
  });
}

void gate(const GateOperands& operands, Extent extent) {
  using enum Activation;
  const Options options = option_if(operands.gate_bias.present(), kGateBias) |
                          option_if(operands.up_bias.present(), kUpBias) |
                          option_if(can_stream(operands.y), kStream);
  with_form<>(options, {operands.gate.dtype, operands.up.dtype},
              {operands.gate_bias.dtype, operands.up_bias.dtype}, [&](auto form) ONEPASS_LAMBDA {
                with_activation<kGeluTanh, kGelu, kSilu, kRelu, kSigmoid>(
                    operands.activation, [&](auto activation) ONEPASS_LAMBDA {
                      gate_rows<activation()>(form, operands, extent);
                    });
              });
}

}  // namespace
}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onepass::cpu {

void gate(const GateOperands& operands, Extent extent) { ONEPASS_DISPATCH(gate)(operands, extent); }

}  // namespace onepass::cpu
#endif
