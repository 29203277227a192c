#pragma once

// What group_norm's checks hand to the encoding of each layout.

#include "base/checker.h"
#include "cpu/group_norm/group_kernels.h"
#include "onepass/group_norm.h"

namespace onepass {

struct GroupNormCall {
  const Checker& check;
  const ConstTensor& x;
  const NormResults<Tensor>& out;
  cpu::GroupParameters parameters;
  double epsilon;

  /// Rough nanoseconds for one element on one core.
  double cost() const { return parameters.activation == Activation::kNone ? 0.2 : 0.45; }
};

void run_channels_last(const GroupNormCall& call, const Context& context);

}  // namespace onepass
