#pragma once

#include "kernels/tiling.h"
#include "onepass/tensor.h"

namespace onepass::ascend {

/// The kernels' name for a tensor's type. The only uint8 tensors that reach them hold int4
/// quantized values.
inline kernel::Storage storage_of(const TensorType& type) {
  switch (type.dtype) {
    case DType::kFloat32:
      return kernel::kFloat32;
    case DType::kFloat16:
      return kernel::kFloat16;
    case DType::kBFloat16:
      return kernel::kBFloat16;
    case DType::kInt8:
      return kernel::kInt8;
    case DType::kUInt8:
      return kernel::kInt4;
    default:
      return kernel::kAbsent;
  }
}

}  // namespace onepass::ascend
