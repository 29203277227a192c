// The kernels' entry points for a direct launch. Those for a graph are in ge/op_kernel.

#include "kernels/launch.h"

#include "kernel_operator.h"
#include "kernels/entries.h"
#include "kernels/rnn.h"

// The launch syntax is not C++, so any other compiler must bring its own.
#ifndef ONEPASS_ON_CORES
#define ONEPASS_ON_CORES(entry, cores, stream) entry<<<cores, 0, stream>>>
#define ONEPASS_ON_AI_CORES ONEPASS_ON_CORES
#endif

namespace kernel = onepass::ascend::kernel;

extern "C" __global__ __vector__ void onepass_direct_add_rms_norm_dynamic_quant(
    GM_ADDR x1, GM_ADDR x2, GM_ADDR gamma, GM_ADDR smooth1, GM_ADDR smooth2, GM_ADDR beta,
    GM_ADDR y1, GM_ADDR y2, GM_ADDR y3, GM_ADDR y4, GM_ADDR x, GM_ADDR scale1, GM_ADDR scale2,
    GM_ADDR workspace, kernel::QuantTiling tiling) {
  const kernel::QuantTensors tensors{x1, x2, gamma, smooth1, smooth2, beta,   y1,
                                     y2, y3, y4,    x,       scale1,  scale2, workspace};
  kernel::run_quantizer(tiling, tensors);
}

extern "C" __global__ __vector__ void onepass_direct_layer_norm(GM_ADDR x, GM_ADDR gamma,
                                                                GM_ADDR beta, GM_ADDR y,
                                                                GM_ADDR mean, GM_ADDR variance,
                                                                kernel::LayerNormTiling tiling) {
  kernel::run_layer_norm(tiling, x, gamma, beta, y, mean, variance);
}

extern "C" __global__ __vector__ void onepass_direct_group_norm(GM_ADDR x, GM_ADDR gamma,
                                                                GM_ADDR beta, GM_ADDR bias,
                                                                GM_ADDR y, GM_ADDR mean,
                                                                GM_ADDR variance,
                                                                kernel::GroupNormTiling tiling) {
  kernel::run_group_norm(tiling, x, gamma, beta, bias, y, mean, variance);
}

extern "C" __global__ __vector__ void onepass_direct_bias_gate_gelu(GM_ADDR x, GM_ADDR bias,
                                                                    GM_ADDR y,
                                                                    kernel::GateTiling tiling) {
  kernel::run_gate(tiling, x, bias, y);
}

// In int8 all vector cores meet once, so the kernel must have all its cores at the same time.
extern "C" __schedmode__(1) __global__ __mix__(1, 2) void onepass_direct_dynamic_rnn_v2(
    GM_ADDR x, GM_ADDR weight_input, GM_ADDR weight_hidden, GM_ADDR b, GM_ADDR seq_length,
    GM_ADDR init_h, GM_ADDR init_c, GM_ADDR y, GM_ADDR output_h, GM_ADDR output_c, GM_ADDR i,
    GM_ADDR j, GM_ADDR f, GM_ADDR o, GM_ADDR tanhc, GM_ADDR workspace, kernel::RnnTiling tiling) {
  const kernel::RnnTensors tensors{
      x, weight_input, weight_hidden, b, seq_length, init_h, init_c, y, output_h, output_c, i, j, f,
      o, tanhc,        workspace};
  kernel::run_rnn(tiling, tensors);
}

namespace onepass::ascend::kernel {

void launch(const QuantTiling& tiling, const Addresses& at, uint32_t cores, void* stream) {
  ONEPASS_ON_CORES(onepass_direct_add_rms_norm_dynamic_quant, cores, stream)
  (at[0], at[1], at[2], at[3], at[4], at[5], at[6], at[7], at[8], at[9], at[10], at[11], at[12],
   at[13], tiling);
}

void launch(const LayerNormTiling& tiling, const Addresses& at, uint32_t cores, void* stream) {
  ONEPASS_ON_CORES(onepass_direct_layer_norm, cores, stream)
  (at[0], at[1], at[2], at[3], at[4], at[5], tiling);
}

void launch(const GroupNormTiling& tiling, const Addresses& at, uint32_t cores, void* stream) {
  ONEPASS_ON_CORES(onepass_direct_group_norm, cores, stream)
  (at[0], at[1], at[2], at[3], at[4], at[5], at[6], tiling);
}

void launch(const GateTiling& tiling, const Addresses& at, uint32_t cores, void* stream) {
  ONEPASS_ON_CORES(onepass_direct_bias_gate_gelu, cores, stream)(at[0], at[1], at[2], tiling);
}

void launch(const RnnTiling& tiling, const Addresses& at, uint32_t cores, void* stream) {
  ONEPASS_ON_AI_CORES(onepass_direct_dynamic_rnn_v2, cores, stream)
  (at[0], at[1], at[2], at[3], at[4], at[5], at[6], at[7], at[8], at[9], at[10], at[11], at[12],
   at[13], at[14], at[15], tiling);
}

}  // namespace onepass::ascend::kernel
