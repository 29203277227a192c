#pragma once

// A recurrent layer's description, and its packed weights.

#include <array>
#include <cstdint>

#include "base/checker.h"
#include "cpu/gemm/packed_matrix.h"
#include "onepass/recurrent.h"

namespace onepass {

enum class Cell : std::uint8_t {
  kLstm,
  kProjectedLstm,
  kGru,
  kResetFirstGru,  ///< without linear_before_reset
};

/// What checking a layer's weights and options tells. Sizes may be unknown.
struct LayerShape {
  Checker check;
  Cell cell;
  Direction direction;
  std::int64_t inputs;   ///< I
  ColumnOrder order;     ///< H, and the gates
  std::int64_t outputs;  ///< P, or H
  DType input_type;      ///< of the packed weights
  DType hidden_type;

  int directions() const { return direction == Direction::kBidirectional ? 2 : 1; }
  bool is_lstm() const { return order.gates == 4; }
  bool quantized() const { return input_type == DType::kInt8; }
  /// Whether a step is two products, of which the second needs all of the first.
  bool has_two_products() const {
    return cell == Cell::kProjectedLstm || cell == Cell::kResetFirstGru;
  }
};

/// The weights of either kind of layer. Each has a D axis, or lacks it when D is 1.
struct LayerWeights {
  ConstTensor input{};
  ConstTensor hidden{};
  ConstTensor input_bias{};
  ConstTensor hidden_bias{};
  ConstTensor projection{};
  float forget_bias = 0;
  ConstTensor input_scale{};
  ConstTensor hidden_scale{};
  ConstTensor projection_scale{};
};

LayerWeights layer_weights(const LstmWeights& weights, const LstmOptions& options);
LayerWeights layer_weights(const GruWeights& weights);

LayerShape check_lstm(const Checker& check, const LstmWeights& weights, const LstmOptions& options);
LayerShape check_gru(const Checker& check, const GruWeights& weights, const GruOptions& options);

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
