#pragma once

// The two passes of group_norm's backward. With n = (x + shift) * inverse, t = n * gamma + beta and
// dt = dy * activation'(t), the first sums dt, dt * n and n, and the second gives dx.

#include "cpu/simd/operand.h"
#include "onepass/activation.h"

namespace onepass::cpu {

/// A tile's channels are its rows, or with `channels_last` its columns. Each table has a float for
/// each of them, and is padded to whole chunks.
struct GroupGradientOperands {
  Operand dy;
  Operand x;
  Operand dx;
  bool channels_last;
  Activation activation;
  const float* shift;
  const float* inverse;
  const float* gamma;
  const float* beta;
};

struct ChannelSums {
  float* dt;
  float* dt_n;
  float* n;
};

/// Adds to the sums. With `keeps_dt` it also writes dt to dx.
void sum_group_gradient(const GroupGradientOperands& operands, Extent extent,
                        const ChannelSums& sums, bool keeps_dt);

/// dx = dt * gamma * inverse + n * along + level
void write_group_gradient(const GroupGradientOperands& operands, Extent extent, const float* along,
                          const float* level);

}  // namespace onepass::cpu
