#pragma once

#include <cstdint>
#include <memory>

#include "cpu/gemm/packed_matrix.h"
#include "onepass/linear.h"

namespace onepass {

/// A packed matrix from one of its rows on, in memory that the caller keeps.
struct MatrixPart {
  ConstTensor
      memory;   ///< dense uint8, on a cache line and at first zeros. Its size tells its format.
  Shape shape;  ///< [N, K] of the whole matrix
  std::int64_t first;  ///< a multiple of cpu::kPanel
};

/// The packed weights of a linear layer, and how its rows are to be quantized.
class PackedLinear {
 public:
  PackedLinear(const Checker& check, const QuantizedLinearWeights& weights);

  static std::int64_t bytes_for(const Checker& check, const Shape& shape, WeightFormat format);
  static WeightFormat format_of(const Checker& check, const MatrixPart& part);
  /// Packs some rows, without a bias.
  static void write(const Checker& check, const QuantizedLinearWeights& rows,
                    const MatrixPart& part);
  /// A layer that rotates, and reads so many rows where they lie. It keeps `owner`.
  PackedLinear(const Checker& check, const MatrixPart& part, std::int64_t count,
               const ConstTensor& smooth_scale, const ConstTensor& bias,
               std::shared_ptr<const void> owner);

  static QuantizedLinear layer_of(std::shared_ptr<const PackedLinear> packed) {
    QuantizedLinear layer;
    layer.packed_ = std::move(packed);
    return layer;
  }
  static const std::shared_ptr<const PackedLinear>& of(const QuantizedLinear& layer) {
    return layer.packed_;
  }

  const Shape& shape() const { return shape_; }
  const cpu::Panels& panels() const { return matrix_.panels(); }
  /// Null if there is none.
  const float* smooth_scale() const { return reinterpret_cast<const float*>(smooth_.get()); }
  bool rotates() const { return rotates_; }
  WeightFormat format() const {
    return panels().is_int4 ? WeightFormat::kInt4 : WeightFormat::kInt8;
  }
  std::int64_t bytes() const { return matrix_.bytes() + (smooth_ ? 4 * shape_[1] : 0); }

  /// Whether the same quantized rows serve both.
  bool reads_like(const PackedLinear& other) const;

  LinearInt8Weights<TensorType> int8_weight_types() const;
  /// `out` must have those types, or hold an int4 layer's portable weight.
  void unpack(const Checker& check, const LinearInt8Weights<Tensor>& out) const;

 private:
  /// Packs into `part` if there is one.
  PackedLinear(const Checker& check, const QuantizedLinearWeights& weights, const MatrixPart* part);

  Shape shape_;
  bool has_bias_;
  bool rotates_;
  Buffer smooth_;
  PackedMatrix matrix_;
  std::shared_ptr<const void> owner_;
};

}  // namespace onepass
