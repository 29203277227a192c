#pragma once

#include <cstdint>

#include "base/checker.h"
#include "onepass/group_norm.h"

namespace onepass {

inline constexpr Checker kGroupNorm("group_norm");

inline std::int64_t pixels_of(const Shape& shape) {
  return shape.slice(2, shape.rank()).elements();
}

inline bool is_channels_last(const ConstTensor& x) {
  return x.shape.rank() > 2 && x.shape[1] > 1 && x.stride(1) == 1 && pixels_of(x.shape) > 1;
}

}  // namespace onepass
