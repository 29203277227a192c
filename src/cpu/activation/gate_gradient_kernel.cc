// The backward pass of the gated activations.

#include "cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/activation/gate_gradient_kernel.cc"
#include <hwy/foreach_target.h>

#include "cpu/activation/gate_kernels.h"
#include "cpu/simd/activations-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {
namespace {

template <Activation kActivation, class Format>
HWY_NOINLINE void differentiate_rows(const GateGradientOperands& shared, Extent extent) {
  const GateGradientOperands o = shared;  // A copy, which no store can change.
  for (std::int64_t row = 0; row < extent.rows; ++row) {
    sweep(0, extent.columns, [&](auto at) ONEPASS_LAMBDA {
      const auto biased = [&](const Operand& x, const float* bias) ONEPASS_LAMBDA {
        const Floats values = load<Format>(at, x.row(row));
        return bias == nullptr ? values : add(values, load_table(bias + at.index));
      };
      const auto give = [&](Floats gradient, const Operand& to, float* sums) ONEPASS_LAMBDA {
        store<Format>(at, to.row(row), gradient, false);
        if (sums != nullptr) add_to_table(gradient, sums + at.index);
      };
      Floats value = splat(0);
      const Floats slope = differentiate<kActivation>(biased(o.gate, o.gate_bias), value);
      const Floats dy = load<Format>(at, o.dy.row(row));
      give(mul(dy, value), o.dup, o.dup_bias);
      give(mul(mul(dy, slope), biased(o.up, o.up_bias)), o.dgate, o.dgate_bias);
    });
  }
}

void gate_gradient(const GateGradientOperands& o, Extent extent) {
  using enum Activation;
  with_float32_or_mixed({o.dy.dtype, o.gate.dtype, o.up.dtype, o.dgate.dtype, o.dup.dtype},
                        [&]<class Format>(Format) ONEPASS_LAMBDA {
                          with_activation<kGeluTanh, kGelu, kSilu, kRelu, kSigmoid, kQuickGelu>(
                              o.activation, [&](auto activation) ONEPASS_LAMBDA {
                                differentiate_rows<activation(), Format>(o, extent);
                              });
                        });
}

}  // namespace
}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onepass::cpu {

void gate_gradient(const GateGradientOperands& operands, Extent extent) {
  ONEPASS_DISPATCH(gate_gradient)(operands, extent);
}

}  // namespace onepass::cpu
#endif
