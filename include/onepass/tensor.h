#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>

#include "onepass/dtype.h"
#include "onepass/shape.h"

namespace onepass {

/// What shape inference knows of a tensor. The default value stands for an absent one.
struct TensorType {
  DType dtype = DType::kNone;
  Shape shape{};

  explicit operator bool() const { return dtype != DType::kNone; }
  friend bool operator==(const TensorType&, const TensorType&) = default;
};

/// Distances between neighbours along each axis, in elements.
using Strides = std::array<std::int64_t, kMaxRank>;

/// The strides of a dense row-major tensor.
inline Strides dense_strides(const Shape& shape) {
  Strides strides{};
  std::uint64_t stride = 1;  // Unsigned, as operators report the shapes that overflow it.
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    strides[static_cast<std::size_t>(axis)] = static_cast<std::int64_t>(stride);
    stride *= static_cast<std::uint64_t>(shape[axis] > 0 ? shape[axis] : 1);
  }
  return strides;
}

/// A strided view of memory that the caller owns. The default value stands for an absent tensor.
template <class Void>
struct TensorView : TensorType {
  Void* data = nullptr;  ///< the element at index 0, 0, ...
  Strides strides{};

  TensorView() = default;
  TensorView(Void* first, DType type, const Shape& sizes, const Strides& distances)
      : TensorType{type, sizes}, data(first), strides(distances) {}
  /// A dense row-major tensor.
  TensorView(Void* first, DType type, const Shape& sizes)
      : TensorView(first, type, sizes, dense_strides(sizes)) {}
  /// A dense row-major tensor of a type that inference returned.
  TensorView(Void* first, const TensorType& type) : TensorView(first, type.dtype, type.shape) {}
  /// A dense tensor without data, for shape inference and planning.
  TensorView(const TensorType& type)  // NOLINT(google-explicit-constructor)
      : TensorView(nullptr, type) {}
  /// Any output can serve as an input.
  template <class Other>
    requires std::convertible_to<Other*, Void*>
  TensorView(const TensorView<Other>& other)  // NOLINT(google-explicit-constructor)
      : TensorView(other.data, other.dtype, other.shape, other.strides) {}

  /// The stride of an axis; negative axes count from the end.
  std::int64_t stride(int axis) const {
    return strides[static_cast<std::size_t>(axis < 0 ? axis + shape.rank() : axis)];
  }

  friend bool operator==(const TensorView&, const TensorView&) = default;
};

using ConstTensor = TensorView<const void>;  ///< an input
using Tensor = TensorView<void>;             ///< an output

}  // namespace onepass
