#pragma once

// Whole recurrent layers. T is the number of steps, B of sequences, I of inputs, H of hidden units
// and D of directions.

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

#include "onepass/context.h"
#include "onepass/export.h"
#include "onepass/quant.h"
#include "onepass/tensor.h"

namespace onepass {

enum class Direction : std::uint8_t { kForward, kReverse, kBidirectional };

/// "forward", "reverse" or "bidirectional", or CANN's "UNIDIRECTIONAL" and "REDIRECTIONAL" for the
/// first two. Throws Error for any other name.
ONEPASS_API Direction direction_named(std::string_view name);

struct RecurrentInputs {
  ConstTensor x{};        ///< [T, B, I]
  ConstTensor lengths{};  ///< [B] integers from 0 to T, in any order; optional
  ConstTensor h0{};       ///< [D, B, H], optional
  ConstTensor c0{};       ///< [D, B, H], optional; for an LSTM only
};

struct RecurrentOptions {
  bool batch_first = false;  ///< x and y are [B, T, ...]
};

/// T is Tensor when running and TensorType when inferring. h may be exactly h0, and c exactly c0.
template <class T>
struct RecurrentResults {
  T y{};  ///< [T, B, D * H] in x's type, 0 past each length
  T h{};  ///< [D, B, H], float32
  T c{};  ///< likewise; for an LSTM only
};

/// The D axis may be left out when it is 1. The matrices are all floats, or all int8 with a float32
/// scale for each of their rows, which makes the layer int8 whatever its options say.
struct LstmWeights {
  ConstTensor weight_ih{};  ///< [D, 4H, I]
  ConstTensor weight_hh{};  ///< [D, 4H, H]
  ConstTensor bias{};       ///< [D, 4H], optional
  /// [D, P, H], optional. P then replaces H in h, y and the last axis of weight_hh.
  ConstTensor weight_hr{};
  ConstTensor weight_ih_scale{};  ///< [D, 4H]
  ConstTensor weight_hh_scale{};  ///< [D, 4H]
  ConstTensor weight_hr_scale{};  ///< [D, P]
};

struct LstmOptions {
  Direction direction = Direction::kForward;
  std::string_view gate_order = "ifgo";  ///< any order of these letters; ONNX has "iofg"
  double forget_bias = 0;
  std::optional<QuantType> quantize{};  ///< none, or kInt8
};

/// The D axis and the scales are as in LstmWeights.
struct GruWeights {
  ConstTensor weight_ih{};        ///< [D, 3H, I]
  ConstTensor weight_hh{};        ///< [D, 3H, H]
  ConstTensor bias_ih{};          ///< [D, 3H], optional
  ConstTensor bias_hh{};          ///< [D, 3H], optional
  ConstTensor weight_ih_scale{};  ///< [D, 3H]
  ConstTensor weight_hh_scale{};  ///< [D, 3H]
};

struct GruOptions {
  Direction direction = Direction::kForward;
  std::string_view gate_order = "rzn";  ///< any order of these letters; ONNX has "zrn"
  bool linear_before_reset = true;      ///< the reset gate scales h's product, and not h
  std::optional<QuantType> quantize{};  ///< none, or kInt8
};

/// The portable form of an int8 layer's weights, which is the same on every CPU. T is Tensor or
/// TensorType. Each has its D axis, and the gates are in the layer's gate_order.
template <class T>
struct RecurrentInt8Weights {
  T weight_ih{};
  T weight_hh{};
  T weight_hr{};  ///< only with a projection
  T weight_ih_scale{};
  T weight_hh_scale{};
  T weight_hr_scale{};
  T bias_ih{};  ///< float32; for an LSTM its one bias, with forget_bias added
  T bias_hh{};  ///< float32; for a GRU only
};

class PackedLayer;

/// A layer with its own packed copy of the weights. It never changes, so threads can share it.
class ONEPASS_API RecurrentLayer {
 public:
  void operator()(const RecurrentInputs& in, const RecurrentResults<Tensor>& out,
                  const RecurrentOptions& options = {}, const Context& context = {}) const;
  RecurrentResults<TensorType> infer(const RecurrentInputs& in,
                                     const RecurrentOptions& options = {}) const;

  /// Writes the weights of an int8 layer. One that is built from them gives the same bits.
  void int8_weights(const RecurrentInt8Weights<Tensor>& out) const;
  RecurrentInt8Weights<TensorType> int8_weight_types() const;

  /// The memory that the packed weights take.
  std::int64_t packed_bytes() const;

 protected:
  explicit RecurrentLayer(std::shared_ptr<const PackedLayer> packed);

 private:
  friend class RecurrentTraining;

  std::shared_ptr<const PackedLayer> packed_;
};

class ONEPASS_API Lstm : public RecurrentLayer {
 public:
  explicit Lstm(const LstmWeights& weights, const LstmOptions& options = {});
};

class ONEPASS_API Gru : public RecurrentLayer {
 public:
  explicit Gru(const GruWeights& weights, const GruOptions& options = {});
};

/// Inference without packing: the weights need no data either.
ONEPASS_API RecurrentResults<TensorType> infer_lstm(const LstmWeights& weights,
                                                    const LstmOptions& layer,
                                                    const RecurrentInputs& in,
                                                    const RecurrentOptions& options = {});
ONEPASS_API RecurrentResults<TensorType> infer_gru(const GruWeights& weights,
                                                   const GruOptions& layer,
                                                   const RecurrentInputs& in,
                                                   const RecurrentOptions& options = {});

struct DynamicRnnV2Inputs {
  ConstTensor x{};              ///< [T, B, I]
  ConstTensor weight_input{};   ///< [I, 4H]
  ConstTensor weight_hidden{};  ///< [H, 4H]
  ConstTensor b{};              ///< [4H], optional
  ConstTensor seq_length{};     ///< [B], optional
  ConstTensor init_h{};         ///< [1, B, H], optional
  ConstTensor init_c{};         ///< [1, B, H], optional
};

struct DynamicRnnV2Options {
  std::string_view gate_order = "ijfo";  ///< or "ifco"; j and c both name the candidate
  double forget_bias = 0;
  Direction direction = Direction::kForward;  ///< or kReverse
  std::optional<QuantType> quantize{};
  bool return_gates = false;
};

template <class T>
struct DynamicRnnV2Results {
  T y{};
  T output_h{};
  T output_c{};
  // With return_gates: [T, B, H] in x's type, after activation, 0 past each length.
  T i{};
  T j{};
  T f{};
  T o{};
  T tanhc{};
};

/// The LSTM in the terms of CANN's DynamicRNNV2. It packs its weights at every call.
ONEPASS_API void dynamic_rnn_v2(const DynamicRnnV2Inputs& in,
                                const DynamicRnnV2Results<Tensor>& out,
                                const DynamicRnnV2Options& options = {},
                                const Context& context = {});
ONEPASS_API DynamicRnnV2Results<TensorType> infer_dynamic_rnn_v2(
    const DynamicRnnV2Inputs& in, const DynamicRnnV2Options& options = {});

}  // namespace onepass
