#pragma once

// What the operators need to know of each code format, and the checks that they share.

#include <initializer_list>
#include <string_view>

#include "base/checker.h"
#include "onepass/quant.h"

namespace onepass {

struct QuantFormat {
  double largest;  ///< Q: the code that a row's peak becomes
  DType storage;
  bool packed;  ///< two codes a byte
};

/// `name` is the argument that gave the type.
inline QuantFormat format_of(const Checker& check, std::string_view name, QuantType type) {
  switch (type) {
    case QuantType::kInt8:
      return {127, DType::kInt8, false};
    case QuantType::kInt4:
      return {7, DType::kUInt8, true};
    case QuantType::kFloat8E4M3FN:
      return {448, DType::kFloat8E4M3FN, false};
    case QuantType::kFloat8E5M2:
      return {57344, DType::kFloat8E5M2, false};
    case QuantType::kHiFloat8:
      return {32768, DType::kUInt8, false};
  }
  check.bad_value(name, " must be a QuantType, got ", static_cast<int>(type));
}

/// Checks parameters of shape [D], which may tell D. Returns the shape of the rows.
inline Shape with_vectors(const Checker& check, const Shape& shape,
                          std::initializer_list<Argument> vectors) {
  Shape length{shape[-1]};
  for (const Argument& vector : vectors) length = check.floats(vector, length);
  return shape.with(-1, length[0]);
}

/// The codes and scales of rows of this shape.
inline DynamicQuantResults<TensorType> branch_types(const Checker& check, const Shape& shape,
                                                    QuantType type) {
  const QuantFormat format = format_of(check, "dst_type", type);
  std::int64_t length = shape[-1];
  if (format.packed && length != kUnknown) {
    if (length % 2 != 0)
      check.bad_value("dst_type int4 needs an even last axis, got shape ", shape);
    length /= 2;
  }
  return {{format.storage, shape.with(-1, length)},
          {DType::kFloat32, shape.slice(0, shape.rank() - 1)}};
}

}  // namespace onepass
