#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>

#include "onepass/export.h"

namespace onepass {

inline constexpr int kMaxRank = 8;

/// A size that is not known yet. Only shape inference accepts it.
inline constexpr std::int64_t kUnknown = -1;

/// Up to kMaxRank sizes. For shape inference, sizes or the rank itself may be unknown.
class ONEPASS_API Shape {
 public:
  /// The shape of a scalar.
  Shape() = default;
  Shape(std::initializer_list<std::int64_t> sizes) : Shape(std::span(sizes.begin(), sizes.end())) {}
  explicit Shape(std::span<const std::int64_t> sizes) {
    for (const std::int64_t size : sizes) push_back(size);
  }

  static Shape unranked() {
    Shape shape;
    shape.rank_ = -1;
    return shape;
  }

  bool has_rank() const { return rank_ >= 0; }
  /// -1 when unknown.
  int rank() const { return rank_; }

  /// The size of an axis; negative axes count from the end. kUnknown when the rank is.
  std::int64_t operator[](int axis) const { return has_rank() ? sizes_[index(axis)] : kUnknown; }
  const std::int64_t* begin() const { return sizes_.data(); }
  const std::int64_t* end() const { return begin() + std::max(rank_, 0); }

  /// The number of elements, or kUnknown. Throws Error if it overflows.
  std::int64_t elements() const;

  /// The axes [first, last). An unknown rank stays unknown.
  Shape slice(int first, int last) const {
    return has_rank() ? Shape(std::span(begin() + first, begin() + last)) : *this;
  }

  /// A copy with one size replaced. An unknown rank stays unknown.
  Shape with(int axis, std::int64_t size) const {
    Shape shape = *this;
    if (has_rank()) shape.sizes_[index(axis)] = size;
    return shape;
  }

  /// Appends an axis. Throws Error past kMaxRank, or for a size below kUnknown.
  void push_back(std::int64_t size) {
    if (rank_ == kMaxRank || size < kUnknown) refuse(size);
    if (has_rank()) sizes_[static_cast<std::size_t>(rank_++)] = size;
  }

  friend bool operator==(const Shape&, const Shape&) = default;

 private:
  std::size_t index(int axis) const {
    return static_cast<std::size_t>(axis < 0 ? axis + rank_ : axis);
  }
  [[noreturn]] void refuse(std::int64_t size) const;

  std::array<std::int64_t, kMaxRank> sizes_{};
  int rank_ = 0;
};

/// "[2, ?, 768]", or "[...]" for an unknown rank.
ONEPASS_API std::string to_string(const Shape& shape);

}  // namespace onepass
