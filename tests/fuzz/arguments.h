#pragma once

// Turns a fuzzer's bytes into arguments. Most are valid, so that calls get past their checks.

#include <algorithm>
#include <array>
#include <cstdlib>
#include <functional>
#include <limits>
#include <span>
#include <vector>

#include "onepass/onepass.h"

namespace onepass::fuzzing {

using Call = std::function<void(const Context&)>;

/// Tensors larger than this get no memory, and their call can only be planned.
inline constexpr std::int64_t kMostElements = 1 << 17;

class Arguments {
 public:
  explicit Arguments(std::span<const std::uint8_t> bytes) : bytes_(bytes) {}

  /// Zero once the bytes have run out.
  int byte() { return position_ < bytes_.size() ? bytes_[position_++] : 0; }
  bool flag() { return byte() % 2 == 1; }
  bool rarely() { return byte() >= 250; }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[static_cast<std::size_t>(byte()) % choices.size()];
  }

  /// One of the values, or rarely any that the type can hold.
  template <class Enum>
  Enum option(std::initializer_list<Enum> values) {
    return rarely() ? static_cast<Enum>(byte()) : pick(values);
  }

  double number(double usual) {
    using Limits = std::numeric_limits<double>;
    return byte() < 200 ? usual
                        : pick({0.0, 1.0, -1.0, 1e-45, 3e38, 1e300, Limits::infinity(),
                                Limits::quiet_NaN()});
  }

  std::int64_t size() {
    if (rarely())
      return pick<std::int64_t>({kUnknown, 1L << 31, 1L << 40, (1L << 62) + 2, INT64_MAX});
    const int kind = byte();
    return kind < 170 ? (kind + 1) % 9 : kind < 245 ? byte() + 1 : 256 * byte() + kind;
  }

  Shape shape(int rank) {
    if (rarely()) return Shape::unranked();
    Shape shape;
    for (int left = rarely() ? byte() % (kMaxRank + 1) : rank; left > 0; --left)
      shape.push_back(size());
    return shape;
  }

  DType float_type() { return option({DType::kFloat32, DType::kFloat16, DType::kBFloat16}); }

  ConstTensor floats(const Shape& shape) {
    return tensor({flag() ? float_type() : usual_type_, shape});
  }
  ConstTensor maybe(const Shape& shape) { return flag() ? floats(shape) : ConstTensor(); }

  /// With memory of exactly its own extent, filled from the fuzzer's bytes.
  Tensor tensor(TensorType type) {
    if (rarely()) type.shape = shape(std::max(type.shape.rank(), 0));
    if (rarely()) type.dtype = static_cast<DType>(byte() % 16);
    if (!type) return {};
    double elements = type.shape.has_rank() ? 1 : kMostElements + 1;
    for (const std::int64_t size : type.shape) {
      elements *= static_cast<double>(size == kUnknown ? kMostElements + 1
                                                       : std::max<std::int64_t>(size, 1));
    }
    if (elements > kMostElements) {
      has_data_ = false;
      return type;
    }
    return place(type, strides(type.shape));
  }

  /// Perhaps exactly `input`.
  Tensor output(const TensorType& type, const ConstTensor& input = {}) {
    if (input && input.data != nullptr && byte() >= 220) {
      return {const_cast<void*>(input.data), input.dtype, input.shape, input.strides};
    }
    return tensor(type);
  }

  bool has_data() const { return has_data_; }
  const std::vector<std::vector<std::byte>>& memory() const { return memory_; }

 private:
  Strides strides(const Shape& shape) {
    Strides strides = dense_strides(shape);
    if (byte() < 128) return strides;
    std::int64_t step = 1;
    const int first = byte();
    for (int count = 0; count < shape.rank(); ++count) {
      const int axis = (first + shape.rank() - count) % shape.rank();
      const auto factor = pick<std::int64_t>({1, 1, 1, 1, 1, -1, 0, count < 2 ? 2 : 1});
      strides[static_cast<std::size_t>(axis)] = step * factor;
      step *= std::max<std::int64_t>(shape[axis] * std::abs(factor), 1);
    }
    return strides;
  }

  Tensor place(const TensorType& type, const Strides& strides) {
    std::int64_t below = 0;
    std::int64_t above = 1;
    for (int axis = 0; axis < type.shape.rank(); ++axis) {
      const std::int64_t reach =
          std::max<std::int64_t>(type.shape[axis] - 1, 0) * strides[static_cast<std::size_t>(axis)];
      (reach < 0 ? below : above) += std::abs(reach);
    }
    const int size = size_of(type.dtype);
    const std::int64_t extent = type.shape.elements() == 0 ? 0 : (below + above) * size;
    std::vector<std::byte>& block = memory_.emplace_back(static_cast<std::size_t>(extent));
    const std::size_t start = static_cast<std::size_t>(byte());
    const bool is_small = type.dtype == DType::kInt32 && !rarely();  // as lengths are
    for (std::size_t index = 0; index < block.size() && !bytes_.empty(); ++index) {
      const int value = bytes_[(start + index) % bytes_.size()];
      block[index] = static_cast<std::byte>(!is_small ? value : index % 4 == 0 ? value % 4 : 0);
    }
    return {block.data() + (extent == 0 ? 0 : below * size), type.dtype, type.shape, strides};
  }

  std::span<const std::uint8_t> bytes_;
  std::size_t position_ = 0;
  bool has_data_ = true;
  std::vector<std::vector<std::byte>> memory_;
  DType usual_type_ = float_type();
};

}  // namespace onepass::fuzzing
