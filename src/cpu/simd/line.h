#pragma once

// Moves rows between a tensor, with any stride and float type, and float32 scratch.

#include <cstddef>
#include <cstdint>

#include "base/strided.h"
#include "cpu/simd/operand.h"

namespace onepass {

/// Elements along a tensor's last axis.
class Line {
 public:
  /// From the element that lies `offset` bytes past the tensor's first.
  Line(const ConstTensor& tensor, std::int64_t offset)
      : data_(bytes_of(tensor) + offset),
        stride_(tensor.stride(-1) * size_of(tensor.dtype)),
        dtype_(tensor.dtype) {}

  /// From the element at this index of a tensor with three axes.
  Line(const ConstTensor& tensor, std::int64_t i, std::int64_t j, std::int64_t k)
      : Line(tensor, (i * tensor.stride(0) + j * tensor.stride(1) + k * tensor.stride(2)) *
                         size_of(tensor.dtype)) {}

  void read(std::int64_t count, float* to) const;
  void write(std::int64_t count, const float* from) const;
  void clear(std::int64_t count) const;

  /// This line and those that follow it, `distance` bytes apart. `stride` is in floats.
  void read(cpu::Extent extent, std::int64_t distance, float* to, std::int64_t stride) const;
  void write(cpu::Extent extent, std::int64_t distance, const float* from,
             std::int64_t stride) const;

 private:
  std::byte* data_;
  std::int64_t stride_;  ///< in bytes
  DType dtype_;
};

}  // namespace onepass
