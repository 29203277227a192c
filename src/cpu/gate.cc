// The kernel of the gated activations.

#include "cpu/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/gate.cc"
#include <hwy/foreach_target.h>

#include "cpu/activations-inl.h"
#include "cpu/row_kernels.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {
namespace {

template <class Format, Activation kActivation>
HWY_NOINLINE void gate_rows(const GateOperands& operands, Extent extent) {
  for (std::int64_t row = 0; row < extent.rows; ++row) {
    const Operand gate = operands.gate.row(row);
    const Operand gate_bias = operands.gate_bias.row(row);
    const Operand up = operands.up.row(row);
    const Operand up_bias = operands.up_bias.row(row);
    const Operand y = output_row(operands.y, row);
    sweep(0, extent.columns, [&](auto at) ONEPASS_LAMBDA {
      const auto biased = [&](const Operand& x, const Operand& bias) ONEPASS_LAMBDA {
        prefetch_ahead<Format>(at, x);
        const Floats values = load<Format>(at, x);
        return bias ? add(values, load_parameter<Format>(at, bias)) : values;
      };
      const Floats activated = activate<kActivation, kDegreeFor<Format>>(biased(gate, gate_bias));
      store<Format>(at, y, mul(activated, biased(up, up_bias)));
    });
  }
}

void gate(const GateOperands& operands, Extent extent) {
  using enum Activation;
  with_format(operands.gate.dtype, {operands.up.dtype},
              {operands.gate_bias.dtype, operands.up_bias.dtype},
              [&]<class Format>(Format) ONEPASS_LAMBDA {
                with_activation<kGeluTanh, kGelu, kSilu, kRelu, kSigmoid>(
                    operands.activation, [&](auto activation) ONEPASS_LAMBDA {
                      gate_rows<Format, activation()>(operands, extent);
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
