#pragma once

// Each operator's whole kernel, for a direct launch and for a graph.

#include "kernel_operator.h"
#include "kernels/bias_gate_gelu.h"
#include "kernels/group_norm.h"
#include "kernels/layer_norm.h"
#include "kernels/quant_rows.h"
#include "kernels/quant_slices.h"

namespace onepass::ascend::kernel {

/// With a key that is known, a graph's kernel holds only the code that it can reach.
template <Key kKey = kNothing>
__aicore__ inline void run_quantizer(const QuantTiling& tiling, const QuantTensors& tensors) {
  AscendC::TPipe pipe;
  const int32_t key = kKey == kNothing ? tiling.grid.key : int32_t{kKey};
  if (key == kNormal || (key == kSingleRow && tiling.grid.pitch >= tiling.grid.width)) {
    QuantRows(pipe, tiling, tensors).run();
  } else {
    QuantSlices(pipe, tiling, tensors).run();
  }
}

__aicore__ inline void run_layer_norm(const LayerNormTiling& tiling, GM_ADDR x, GM_ADDR gamma,
                                      GM_ADDR beta, GM_ADDR y, GM_ADDR mean, GM_ADDR variance) {
  AscendC::TPipe pipe;
  LayerNorm(pipe, tiling, x, gamma, beta).run(y, mean, variance);
}

__aicore__ inline void run_group_norm(const GroupNormTiling& tiling, GM_ADDR x, GM_ADDR gamma,
                                      GM_ADDR beta, GM_ADDR bias, GM_ADDR y, GM_ADDR mean,
                                      GM_ADDR variance) {
  AscendC::TPipe pipe;
  GroupNorm(pipe, tiling, x, gamma, beta, bias).run(y, mean, variance);
}

__aicore__ inline void run_gate(const GateTiling& tiling, GM_ADDR x, GM_ADDR bias, GM_ADDR y) {
  AscendC::TPipe pipe;
  BiasGateGelu(pipe, tiling, x, bias).run(y);
}

}  // namespace onepass::ascend::kernel
