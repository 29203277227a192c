#pragma once

#include <algorithm>
#include <limits>

#include "kernels/tiling.h"
#include "onepass/quant.h"

namespace onepass::ascend {

/// The kernels' name for a tensor's type.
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
    case DType::kInt32:
      return kernel::kInt32;
    case DType::kInt64:
      return kernel::kInt64;
    default:
      return kernel::kAbsent;
  }
}

inline kernel::Storage storage_of(QuantType type) {
  switch (type) {
    case QuantType::kInt8:
      return kernel::kInt8;
    case QuantType::kInt4:
      return kernel::kInt4;
    case QuantType::kFloat8E4M3FN:
      return kernel::kFloat8E4M3FN;
    case QuantType::kFloat8E5M2:
      return kernel::kFloat8E5M2;
    default:
      return kernel::kHiFloat8;
  }
}

/// A positive epsilon stays positive, however small.
inline kernel::Epsilon epsilon_of(double epsilon) {
  const auto narrowed = [](double value) {
    using Limits = std::numeric_limits<float>;
    return value > 0 ? static_cast<float>(std::clamp<double>(value, Limits::min(), Limits::max()))
                     : 0.0F;
  };
  return {narrowed(epsilon), narrowed(epsilon * kernel::kRescale * kernel::kRescale)};
}

}  // namespace onepass::ascend
