#pragma once

// DynamicRNNV2's Cube core: all four gates of x, and of h, as one product each.

#include "kernel_operator.h"
#include "kernels/cube_product.h"
#include "kernels/rnn_exchange.h"

namespace onepass::ascend::kernel {

template <class T, class Sum>
class RnnProducts {
 public:
  __aicore__ inline RnnProducts(AscendC::TPipe& pipe, const RnnTiling& tiling,
                                const RnnTensors& tensors)
      : tiling_(tiling),
        tensors_(tensors),
        exchange_(tiling, tensors, AscendC::GetBlockIdx()),
        product_(pipe, kGates * tiling.units, tiling.l1_rows_bytes,
                 tiling.keeps_input == 0 || tiling.keeps_hidden == 0),
        input_{kQuantized ? exchange_.quantized_weights(0) : tensors.weight_input, tiling.inputs},
        hidden_{kQuantized ? exchange_.quantized_weights(tiling.inputs) : tensors.weight_hidden,
                tiling.units} {}

  __aicore__ inline void run() {
    for (; exchange_.band().rows > 0; exchange_.advance()) {
      const int32_t steps = exchange_.steps();
      for (int32_t step = 0; step < steps; ++step) {
        AscendC::CrossCoreWaitFlag(kOperands);
        if (step == 0) {
          keep_weights();
          multiply_x(0, steps);
        }
        product_.multiply(exchange_.hidden_sums(), tiling_.sums_stride,
                          {exchange_.h(), exchange_.band().rows, tiling_.parts,
                           tiling_.band_rows * tiling_.units},
                          hidden_);
        AscendC::CrossCoreSetFlag<kCubeAndVector, PIPE_FIX>(kProducts);
        if (step + 1 < steps) multiply_x(step + 1, steps);
      }
    }
    product_.drop(input_);
    product_.drop(hidden_);
  }

 private:
  using Product = CubeProduct<T, Sum>;
  static constexpr bool kQuantized = sizeof(T) == 1;

  /// Quantized weights are not there before the first flag.
  __aicore__ inline void keep_weights() {
    if (tiling_.keeps_input != 0 && !input_.kept) product_.keep(input_);
    if (tiling_.keeps_hidden != 0 && !hidden_.kept) product_.keep(hidden_);
  }

  __aicore__ inline void multiply_x(int32_t step, int32_t steps) {
    const Band band = exchange_.band();
    const int64_t row = exchange_.time_of(step, steps) * tiling_.batch + band.row;
    GM_ADDR x =
        kQuantized ? exchange_.quantized_x(step) : tensors_.x + row * tiling_.inputs * sizeof(T);
    product_.multiply(exchange_.input_sums(step), tiling_.sums_stride, {x, band.rows, 1, 0},
                      input_);
  }

  const RnnTiling& tiling_;
  const RnnTensors& tensors_;
  Exchange exchange_;
  Product product_;
  typename Product::Weights input_;
  typename Product::Weights hidden_;
};

__aicore__ inline void run_rnn_products(AscendC::TPipe& pipe, const RnnTiling& tiling,
                                        const RnnTensors& tensors) {
  if (tiling.operand == kInt8) {
    RnnProducts<int8_t, int32_t>(pipe, tiling, tensors).run();
  } else if (tiling.operand == kFloat16) {
    RnnProducts<half, float>(pipe, tiling, tensors).run();
  } else if (tiling.operand == kBFloat16) {
    RnnProducts<bfloat16_t, float>(pipe, tiling, tensors).run();
  } else {
    RnnProducts<float, float>(pipe, tiling, tensors).run();
  }
}

}  // namespace onepass::ascend::kernel
