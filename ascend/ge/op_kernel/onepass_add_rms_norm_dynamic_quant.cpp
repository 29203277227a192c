#include "kernels/entries.h"

extern "C" __global__ __aicore__ void onepass_add_rms_norm_dynamic_quant(
    GM_ADDR x1, GM_ADDR x2, GM_ADDR gamma, GM_ADDR smooth_scale1, GM_ADDR smooth_scale2,
    GM_ADDR beta, GM_ADDR y1, GM_ADDR y2, GM_ADDR y3, GM_ADDR y4, GM_ADDR x, GM_ADDR scale1,
    GM_ADDR scale2, GM_ADDR workspace, GM_ADDR tiling) {
  namespace kernel = onepass::ascend::kernel;
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  REGISTER_TILING_DEFAULT(onepass::ascend::kernel::QuantTiling);
  GET_TILING_DATA(data, tiling);
  const kernel::QuantTensors tensors{x1,
                                     x2,
                                     gamma,
                                     smooth_scale1,
                                     smooth_scale2,
                                     beta,
                                     y1,
                                     y2,
                                     y3,
                                     y4,
                                     x,
                                     scale1,
                                     scale2,
                                     AscendC::GetUserWorkspace(workspace)};
  if (TILING_KEY_IS(0)) return;
  if (TILING_KEY_IS(1)) kernel::run_quantizer<kernel::kNormal>(data, tensors);
  if (TILING_KEY_IS(2)) kernel::run_quantizer<kernel::kSingleRow>(data, tensors);
  if (TILING_KEY_IS(3)) kernel::run_quantizer<kernel::kSliceD>(data, tensors);
}
