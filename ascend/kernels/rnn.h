#pragma once

// DynamicRNNV2's whole kernel, on either kind of core.

#include "kernel_operator.h"
#include "kernels/rnn_gates.h"
#include "kernels/rnn_products.h"

namespace onepass::ascend::kernel {

__aicore__ inline void run_rnn(const RnnTiling& tiling, const RnnTensors& tensors) {
  AscendC::TPipe pipe;
  if ASCEND_IS_AIC {
    run_rnn_products(pipe, tiling, tensors);
  } else {
    RnnGates(pipe, tiling, tensors).run();
  }
}

}  // namespace onepass::ascend::kernel
