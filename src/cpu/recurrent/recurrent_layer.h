#pragma once

// A recurrent layer's packed weights.

#include <array>
#include <cstdint>

#include "cpu/gemm/packed_matrix.h"
#include "schema/recurrent.h"

namespace onepass {

class PackedLayer {
 public:
  struct Matrices {
    PackedMatrix input;
    PackedMatrix hidden;
    PackedMatrix projection;
  };

  /// The weights must have passed the checks that gave `shape`, and Checker::memory.
  PackedLayer(const LayerShape& shape, const LayerWeights& weights);

  const LayerShape& shape() const { return shape_; }
  const Matrices& matrices(int direction) const {
    return matrices_[static_cast<std::size_t>(direction)];
  }
  std::int64_t bytes() const;

  RecurrentInt8Weights<TensorType> int8_weight_types() const;
  /// `out` must have those types.
  void unpack(const RecurrentInt8Weights<Tensor>& out) const;

 private:
  LayerShape shape_;
  std::array<Matrices, 2> matrices_;
};

}  // namespace onepass
