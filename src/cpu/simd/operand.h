#pragma once

// How kernels see tensors: rows of contiguous elements.

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "onepass/dtype.h"

namespace onepass::cpu {

/// No instruction set's chunk is longer (512-bit vectors). Tables that kernels read have this much
/// padding.
inline constexpr std::int64_t kLongestChunk = 64;

struct Extent {
  std::int64_t rows;
  std::int64_t columns;
};

/// Rows of one tensor, at any alignment. A null pointer means that the tensor is absent.
struct Operand {
  std::byte* data;
  std::int64_t stride;  ///< bytes from one row to the next
  std::int64_t ahead;   ///< bytes from here to what the next call will use, for prefetching
  DType dtype;
  bool stream;  ///< an output that should bypass the cache

  bool present() const { return data != nullptr; }

  /// The same operand, starting at a later row.
  Operand row(std::int64_t index) const {
    return {data + index * stride, stride, ahead, dtype, stream};
  }

  /// The same operand, starting at a later column.
  Operand column(std::int64_t index) const {
    return {data + index * size_of(dtype), stride, ahead, dtype, stream};
  }

  /// For operands with one float32 a row.
  float scalar(std::int64_t index) const {
    float value = 0;
    std::memcpy(&value, data + index * stride, sizeof(value));
    return value;
  }
  void set_scalar(std::int64_t index, float value) const {
    std::memcpy(data + index * stride, &value, sizeof(value));
  }
};

/// Rows of float32 in scratch, so many elements apart.
inline Operand float_rows(const float* data, std::int64_t stride = 0) {
  return {reinterpret_cast<std::byte*>(const_cast<float*>(data)), 4 * stride, 0, DType::kFloat32,
          false};
}

/// Makes this thread's streamed stores visible before anything that it does next.
inline void fence_streams() {
#if defined(__x86_64__)
  __builtin_ia32_sfence();
#endif
}

}  // namespace onepass::cpu
