#pragma once

// The prototypes, which give a program the classes ge::op::Onepass*. They follow host/signatures.h.

#include "graph/operator_reg.h"

// clang-format off
namespace ge {

#define ONEPASS_DATA TensorType({DT_FLOAT16, DT_BF16, DT_FLOAT})
#define ONEPASS_FLOAT TensorType({DT_FLOAT})
#define ONEPASS_QUANTIZED TensorType({DT_INT8, DT_INT4, DT_HIFLOAT8, DT_FLOAT8_E5M2, DT_FLOAT8_E4M3FN})

REG_OP(OnepassAddRmsNormDynamicQuant)
    .INPUT(x1, ONEPASS_DATA)
    .INPUT(x2, ONEPASS_DATA)
    .INPUT(gamma, ONEPASS_DATA)
    .OPTIONAL_INPUT(smooth_scale1, ONEPASS_DATA)
    .OPTIONAL_INPUT(smooth_scale2, ONEPASS_DATA)
    .OPTIONAL_INPUT(beta, ONEPASS_DATA)
    .OUTPUT(y1, ONEPASS_QUANTIZED)
    .OUTPUT(y2, ONEPASS_QUANTIZED)
    .OUTPUT(y3, ONEPASS_FLOAT)
    .OUTPUT(y4, ONEPASS_DATA)
    .OUTPUT(x, ONEPASS_DATA)
    .OUTPUT(scale1, ONEPASS_FLOAT)
    .OUTPUT(scale2, ONEPASS_FLOAT)
    .ATTR(epsilon, Float, 1e-6F)
    .ATTR(output_mask, ListBool, {})
    .ATTR(dst_type, Int, DT_INT8)
    .OP_END_FACTORY_REG(OnepassAddRmsNormDynamicQuant)

REG_OP(OnepassLayerNorm)
    .INPUT(x, ONEPASS_DATA)
    .OPTIONAL_INPUT(gamma, ONEPASS_DATA)
    .OPTIONAL_INPUT(beta, ONEPASS_DATA)
    .OUTPUT(y, ONEPASS_DATA)
    .OUTPUT(mean, ONEPASS_FLOAT)
    .OUTPUT(variance, ONEPASS_FLOAT)
    .ATTR(epsilon, Float, 1e-5F)
    .ATTR(axis, Int, -1)
    .ATTR(return_stats, Bool, false)
    .OP_END_FACTORY_REG(OnepassLayerNorm)

REG_OP(OnepassGroupNorm)
    .INPUT(x, ONEPASS_DATA)
    .OPTIONAL_INPUT(gamma, ONEPASS_DATA)
    .OPTIONAL_INPUT(beta, ONEPASS_DATA)
    .OPTIONAL_INPUT(bias, ONEPASS_DATA)
    .OUTPUT(y, ONEPASS_DATA)
    .OUTPUT(mean, ONEPASS_FLOAT)
    .OUTPUT(variance, ONEPASS_FLOAT)
    .REQUIRED_ATTR(num_groups, Int)
    .ATTR(epsilon, Float, 1e-5F)
    .ATTR(activation, String, "")
    .ATTR(return_stats, Bool, false)
    .OP_END_FACTORY_REG(OnepassGroupNorm)

REG_OP(OnepassBiasGateGelu)
    .INPUT(x, ONEPASS_DATA)
    .OPTIONAL_INPUT(bias, ONEPASS_DATA)
    .OUTPUT(y, ONEPASS_DATA)
    .OP_END_FACTORY_REG(OnepassBiasGateGelu)

REG_OP(OnepassDynamicRnn)
    .INPUT(x, ONEPASS_DATA)
    .INPUT(weight_input, ONEPASS_DATA)
    .INPUT(weight_hidden, ONEPASS_DATA)
    .OPTIONAL_INPUT(b, ONEPASS_DATA)
    .OPTIONAL_INPUT(seq_length, TensorType({DT_INT32}))
    .OPTIONAL_INPUT(init_h, ONEPASS_FLOAT)
    .OPTIONAL_INPUT(init_c, ONEPASS_FLOAT)
    .OUTPUT(y, ONEPASS_DATA)
    .OUTPUT(output_h, ONEPASS_FLOAT)
    .OUTPUT(output_c, ONEPASS_FLOAT)
    .OUTPUT(i, ONEPASS_DATA)
    .OUTPUT(j, ONEPASS_DATA)
    .OUTPUT(f, ONEPASS_DATA)
    .OUTPUT(o, ONEPASS_DATA)
    .OUTPUT(tanhc, ONEPASS_DATA)
    .ATTR(gate_order, String, "ijfo")
    .ATTR(forget_bias, Float, 0.0F)
    .ATTR(direction, String, "forward")
    .ATTR(quantize, String, "")
    .ATTR(return_gates, Bool, false)
    .OP_END_FACTORY_REG(OnepassDynamicRnn)

#undef ONEPASS_DATA
#undef ONEPASS_FLOAT
#undef ONEPASS_QUANTIZED

}  // namespace ge
// clang-format on
