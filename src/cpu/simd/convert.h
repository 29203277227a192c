#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/simd/operand.h"

namespace onepass::cpu {

/// Contiguous elements of a float type, at any alignment, to and from float32.
void widen(const std::byte* from, DType dtype, std::int64_t count, float* to);
void narrow(const float* from, std::int64_t count, std::byte* to, DType dtype);

/// Several rows, where one side is float32.
void convert_rows(const Operand& from, const Operand& to, Extent extent);

/// to += from, for scratch of whole cache lines.
void add_floats(const float* from, std::int64_t count, float* to);

/// Transposes float32 scratch. `extent` is that of `from`, and is rounded up to multiples of 4,
/// which both sides must hold. Strides are in floats.
void transpose(const float* from, std::int64_t from_stride, Extent extent, float* to,
               std::int64_t to_stride);

}  // namespace onepass::cpu
