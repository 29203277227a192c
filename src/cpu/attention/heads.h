#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/attention/blocking.h"
#include "cpu/simd/line.h"

namespace onepass {

/// One of attention's q, k, v and y. Strides are in bytes.
struct Heads {
  Heads(const ConstTensor& given, std::int64_t size) : tensor(given), depth(size) {
    const int rank = given.shape.rank();
    const std::int64_t bytes = size_of(given.dtype);
    sequence_stride = rank == 2 ? 0 : given.stride(0) * bytes;
    token_stride = given.stride(rank == 2 ? 0 : 1) * bytes;
    head_stride = (rank == 4 ? given.stride(2) : given.stride(-1) * depth) * bytes;
    is_direct = given.dtype == DType::kFloat32 && given.stride(-1) == 1 && depth % 4 == 0 &&
                reinterpret_cast<std::uintptr_t>(given.data) % alignof(float) == 0;
  }

  std::byte* address(const QueryBlock& block, std::int64_t token, std::int64_t head) const {
    return bytes_of(tensor) + block.sequence * sequence_stride +
           (block.start + token) * token_stride + head * head_stride;
  }
  Line at(const QueryBlock& block, std::int64_t token, std::int64_t head) const {
    return {tensor, address(block, token, head) - bytes_of(tensor)};
  }

  const ConstTensor tensor;
  std::int64_t depth;
  std::int64_t sequence_stride;
  std::int64_t token_stride;
  std::int64_t head_stride;
  bool is_direct;  ///< Kernels can use its heads where they lie.
};

/// Keys or values as a product reads them. The stride is in floats.
struct KeyRows {
  const float* data;
  std::int64_t stride;
  const float* scales = nullptr;  ///< for each key, if they are in int16
  int shift = 0;                  ///< 1 if a row holds two keys

  KeyRows from(std::int64_t key) const {
    return {data + (key >> shift) * stride, stride, scales != nullptr ? scales + key : nullptr,
            shift};
  }
};

}  // namespace onepass
