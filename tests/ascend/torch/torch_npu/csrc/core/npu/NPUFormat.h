#pragma once

// Stands in for torch_npu's header of this name. The model's tensors are all in the format ND.

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace at_npu::native {

inline std::int64_t get_npu_format(const at::Tensor& /*tensor*/) { return 2; }

}  // namespace at_npu::native
