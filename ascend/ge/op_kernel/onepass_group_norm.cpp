#include "kernels/entries.h"

extern "C" __global__ __aicore__ void onepass_group_norm(GM_ADDR x, GM_ADDR gamma, GM_ADDR beta,
                                                         GM_ADDR bias, GM_ADDR y, GM_ADDR mean,
                                                         GM_ADDR variance, GM_ADDR /*workspace*/,
                                                         GM_ADDR tiling) {
  namespace kernel = onepass::ascend::kernel;
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  REGISTER_TILING_DEFAULT(onepass::ascend::kernel::GroupNormTiling);
  GET_TILING_DATA(data, tiling);
  if (TILING_KEY_IS(0)) return;
  if (TILING_KEY_IS(2)) kernel::run_group_norm(data, x, gamma, beta, bias, y, mean, variance);
  if (TILING_KEY_IS(3)) kernel::run_group_norm(data, x, gamma, beta, bias, y, mean, variance);
}
