#include "kernels/rnn.h"

extern "C" __global__ __aicore__ void onepass_dynamic_rnn(
    GM_ADDR x, GM_ADDR weight_input, GM_ADDR weight_hidden, GM_ADDR b, GM_ADDR seq_length,
    GM_ADDR init_h, GM_ADDR init_c, GM_ADDR y, GM_ADDR output_h, GM_ADDR output_c, GM_ADDR i,
    GM_ADDR j, GM_ADDR f, GM_ADDR o, GM_ADDR tanhc, GM_ADDR workspace, GM_ADDR tiling) {
  namespace kernel = onepass::ascend::kernel;
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);
  REGISTER_TILING_DEFAULT(onepass::ascend::kernel::RnnTiling);
  GET_TILING_DATA(data, tiling);
  const kernel::RnnTensors tensors{x,
                                   weight_input,
                                   weight_hidden,
                                   b,
                                   seq_length,
                                   init_h,
                                   init_c,
                                   y,
                                   output_h,
                                   output_c,
                                   i,
                                   j,
                                   f,
                                   o,
                                   tanhc,
                                   AscendC::GetUserWorkspace(workspace)};
  if (TILING_KEY_IS(0)) return;
  if (TILING_KEY_IS(1)) kernel::run_rnn(data, tensors);
}
