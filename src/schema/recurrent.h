#pragma once

// What the drivers of the recurrent layers take from their checks.

#include <cstdint>
#include <string_view>

#include "base/checker.h"
#include "onepass/recurrent.h"
#include "schema/weights.h"

namespace onepass {

inline constexpr Checker kLstmLayer("LSTM");
inline constexpr Checker kGruLayer("GRU");
inline constexpr Checker kDynamicRnn("dynamic_rnn_v2");

/// What an operator calls the inputs that follow x.
struct InputNames {
  std::string_view lengths = "lengths";
  std::string_view h0 = "h0";
  std::string_view c0 = "c0";
};
inline constexpr InputNames kCannNames{"seq_length", "init_h", "init_c"};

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
  GateOrder order;       ///< H, and the gates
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

/// Checks the weights under CANN's names, so that the LSTM's own checks cannot fail on them.
LayerShape check_dynamic_rnn(const DynamicRnnV2Inputs& in, const DynamicRnnV2Options& options);

/// Checks a call of a layer.
RecurrentResults<TensorType> infer_layer(const LayerShape& layer, const RecurrentInputs& in,
                                         const RecurrentOptions& options,
                                         const InputNames& names = {});

}  // namespace onepass
