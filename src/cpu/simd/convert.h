#pragma once

#include <cstddef>
#include <cstdint>

#include "onepass/dtype.h"

namespace onepass::cpu {

/// Contiguous elements of a float type, at any alignment, to and from float32.
void widen(const std::byte* from, DType dtype, std::int64_t count, float* to);
void narrow(const float* from, std::int64_t count, std::byte* to, DType dtype);

}  // namespace onepass::cpu
