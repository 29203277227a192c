#pragma once

#include <cstdint>
#include <memory>

#include "cpu/gemm/packed_matrix.h"
#include "onepass/linear.h"

namespace onepass {

/// The packed weights of a linear layer, and how its rows are to be quantized.
class PackedLinear {
 public:
  PackedLinear(const Checker& check, const QuantizedLinearWeights& weights);

  static const std::shared_ptr<const PackedLinear>& of(const QuantizedLinear& layer) {
    return layer.packed_;
  }

  const Shape& shape() const { return shape_; }
  const cpu::Panels& panels() const { return matrix_.panels(); }
  /// Null if there is none.
  const float* smooth_scale() const { return reinterpret_cast<const float*>(smooth_.get()); }
  bool rotates() const { return rotates_; }
  std::int64_t bytes() const { return matrix_.bytes() + (smooth_ ? 4 * shape_[1] : 0); }

  /// Whether the same quantized rows serve both.
  bool reads_like(const PackedLinear& other) const;

  LinearInt8Weights<TensorType> int8_weight_types() const;
  /// `out` must have those types.
  void unpack(const Checker& check, const LinearInt8Weights<Tensor>& out) const;
  void dequantize(const Checker& check, const Tensor& out) const;

 private:
  Shape shape_;
  bool has_bias_;
  bool rotates_;
  Buffer smooth_;
  PackedMatrix matrix_;
};

}  // namespace onepass
