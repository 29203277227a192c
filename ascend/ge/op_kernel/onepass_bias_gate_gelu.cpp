#include "kernels/entries.h"

extern "C" __global__ __aicore__ void onepass_bias_gate_gelu(GM_ADDR x, GM_ADDR bias, GM_ADDR y,
                                                             GM_ADDR /*workspace*/,
                                                             GM_ADDR tiling) {
  namespace kernel = onepass::ascend::kernel;
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  REGISTER_TILING_DEFAULT(onepass::ascend::kernel::GateTiling);
  GET_TILING_DATA(data, tiling);
  if (TILING_KEY_IS(0)) return;
  if (TILING_KEY_IS(1)) kernel::run_gate(data, x, bias, y);
  if (TILING_KEY_IS(3)) kernel::run_gate(data, x, bias, y);
}
