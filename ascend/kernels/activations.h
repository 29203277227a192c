#pragma once

#include "kernel_operator.h"
#include "kernels/buffers.h"

namespace onepass::ascend::kernel {

/// Applies a Nonlinearity in place. SiLU is x * sigmoid(x), and the tanh form of GELU is
/// x * sigmoid(2 * sqrt(2 / pi) * (x + 0.044715 * x^3)). Where Exp overflows, the quotient is 0.
__aicore__ inline void activate(int32_t activation, const Floats& x, const Floats& spare,
                                int32_t count) {
  constexpr float kLinear = -1.5957691216F;
  constexpr float kCubic = kLinear * 0.044715F;
  if (activation == kIdentity) return;
  if (activation == kRelu) {
    AscendC::Maxs(x, x, 0.0F, count);
    return;
  }
  if (activation == kSilu) {
    AscendC::Muls(spare, x, -1.0F, count);
  } else {
    AscendC::Mul(spare, x, x, count);
    AscendC::Muls(spare, spare, kCubic, count);
    AscendC::Adds(spare, spare, kLinear, count);
    AscendC::Mul(spare, spare, x, count);
  }
  AscendC::Exp(spare, spare, count);
  AscendC::Adds(spare, spare, 1.0F, count);
  AscendC::Div(x, x, spare, count);
}

/// numerator / (1 + exp(slope * x))
__aicore__ inline void logistic(const Floats& to, const Floats& x, const Floats& spare,
                                float numerator, float slope, int32_t count) {
  AscendC::Muls(spare, x, slope, count);
  AscendC::Exp(spare, spare, count);
  AscendC::Adds(spare, spare, 1.0F, count);
  AscendC::Duplicate(to, numerator, count);
  AscendC::Div(to, to, spare, count);
}

__aicore__ inline void sigmoid(const Floats& to, const Floats& x, const Floats& spare,
                               int32_t count) {
  logistic(to, x, spare, 1.0F, -1.0F, count);
}

__aicore__ inline void hyperbolic_tangent(const Floats& to, const Floats& x, const Floats& spare,
                                          int32_t count) {
  logistic(to, x, spare, 2.0F, -2.0F, count);
  AscendC::Adds(to, to, -1.0F, count);
}

}  // namespace onepass::ascend::kernel
