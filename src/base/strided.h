#pragma once

// Index arithmetic and copies over strided memory.

#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "base/scalar.h"
#include "onepass/tensor.h"

namespace onepass {

/// Axes of one tensor, outermost first, with neighbours that are contiguous merged.
class Axes {
 public:
  /// Appends the axes [first, last) of `tensor` once it is broadcast to `shape`.
  void append(const ConstTensor& tensor, const Shape& shape, int first, int last) {
    const int missing = shape.rank() - tensor.shape.rank();
    for (int axis = first; axis < last; ++axis) {
      const bool repeats = axis < missing || tensor.shape[axis - missing] == 1;
      push_back(shape[axis], repeats ? 0 : tensor.stride(axis - missing) * size_of(tensor.dtype));
    }
  }

  /// Appends an axis on the inside. `stride` is in bytes.
  void push_back(std::int64_t size, std::int64_t stride) {
    if (size == 1) return;
    if (rank_ > 0 && axes_[rank_ - 1].stride == stride * size) {
      axes_[rank_ - 1].size *= size;
    } else {
      axes_[rank_++].size = size;
    }
    axes_[rank_ - 1].stride = stride;
  }

  /// The size and stride of the innermost axis: a run of indices with one stride.
  std::int64_t run() const { return rank_ == 0 ? 1 : axes_[rank_ - 1].size; }
  std::int64_t inner_stride() const { return rank_ == 0 ? 0 : axes_[rank_ - 1].stride; }

  /// Whether all indices follow each other at this many bytes.
  bool is_dense(int element_size) const {
    return rank_ == 0 || (rank_ == 1 && axes_[0].stride == element_size);
  }

  /// The byte offset of a row-major index.
  std::int64_t offset(std::int64_t index) const {
    std::int64_t bytes = 0;
    for (std::size_t axis = rank_; axis > 1; --axis) {
      bytes += index % axes_[axis - 1].size * axes_[axis - 1].stride;
      index /= axes_[axis - 1].size;
    }
    return rank_ == 0 ? 0 : bytes + index * axes_[0].stride;
  }

 private:
  struct Axis {
    std::int64_t size;
    std::int64_t stride;
  };

  std::size_t rank_ = 0;
  // Only the first rank_ entries are ever read; small calls cannot afford to clear the rest.
  std::array<Axis, kMaxRank> axes_;
};

/// One side of a two-dimensional copy. Strides are in bytes.
struct Plane {
  std::byte* data;
  std::int64_t row_stride;
  std::int64_t column_stride;
};

/// Copies rows x columns elements of 1, 2, 4 or 8 bytes.
void copy_plane(Plane from, Plane to, std::int64_t rows, std::int64_t columns, int element_size);

/// The first byte of a view. Inputs and outputs share the code that walks them, hence the cast.
inline std::byte* bytes_of(const ConstTensor& tensor) {
  return static_cast<std::byte*>(const_cast<void*>(tensor.data));
}

/// One element of a vector of integers.
inline std::int64_t integer_at(const ConstTensor& vector, std::int64_t index) {
  return load_integer(bytes_of(vector) + index * vector.stride(0) * size_of(vector.dtype),
                      vector.dtype);
}

/// `count` indices of the first axis, from `first` on. An absent tensor stays absent.
template <class Void>
TensorView<Void> slice_of(TensorView<Void> view, std::int64_t first, std::int64_t count) {
  if (!view) return view;
  view.data = bytes_of(view) + first * view.stride(0) * size_of(view.dtype);
  view.shape = view.shape.with(0, count);
  return view;
}

template <class Void>
TensorView<Void> swap_first_axes(TensorView<Void> view) {
  if (view.shape.rank() < 2) return view;
  view.shape = view.shape.with(0, view.shape[1]).with(1, view.shape[0]);
  std::swap(view.strides[0], view.strides[1]);
  return view;
}

}  // namespace onepass
