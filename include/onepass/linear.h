#pragma once

// Linear layers in int8. N is the number of outputs and K of inputs. Each layer owns a packed copy
// of its weights and never changes, so threads can share it, and so can copies, groups and MLPs.

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include "onepass/activation.h"
#include "onepass/context.h"
#include "onepass/export.h"
#include "onepass/tensor.h"

namespace onepass {

/// How a layer keeps its weights. In int4 each is one of 16 int8 levels, and K must be even.
enum class WeightFormat : std::uint8_t { kInt8, kInt4 };

/// From "int8" or "int4".
ONEPASS_API WeightFormat weight_format_named(std::string_view name);

/// Float weights are divided by smooth_scale, rotated and quantized, with a scale for each of the
/// N. Integer weights have been through that already: they are what int8_weights or int4_weights
/// gives.
struct QuantizedLinearWeights {
  ConstTensor weight{};        ///< [N, K], or uint8 [N, K / 2] for int4
  ConstTensor bias{};          ///< [N], optional
  ConstTensor weight_scale{};  ///< float32 [N]; given exactly when weight holds integers
  ConstTensor smooth_scale{};  ///< [K], finite and without zeros; optional
  bool rotate = false;         ///< as in dynamic_quant
  WeightFormat format = WeightFormat::kInt8;
};

/// The portable form of a layer's weights, which is the same on every CPU. T is Tensor or
/// TensorType. bias and smooth_scale are float32, and absent if the layer has none.
template <class T>
struct LinearInt8Weights {
  T weight{};
  T bias{};
  T weight_scale{};
  T smooth_scale{};
};

/// Float rows, which the layer quantizes as dynamic_quant does with its own smooth_scale and
/// rotation; or what a quantizing operator returned for those.
struct QuantizedLinearInputs {
  ConstTensor y{};         ///< [..., K]
  ConstTensor scale{};     ///< float32 [...]; given exactly when y is int8
  ConstTensor residual{};  ///< of the result's shape, optional. The result may be exactly it.
};

struct QuantizedLinearOptions {
  DType dtype = DType::kNone;  ///< of the result; by default y's, or float32 if y is int8
  Activation activation = Activation::kNone;
  /// If set, that half of the N outputs is activated and multiplies the other half.
  std::optional<Gate> gate{};
};

class PackedLinear;

/// activation((y * scale) * weight' + bias) + residual, with the integer product exact.
class ONEPASS_API QuantizedLinear {
 public:
  explicit QuantizedLinear(const QuantizedLinearWeights& weights);

  void operator()(const QuantizedLinearInputs& in, const Tensor& out,
                  const QuantizedLinearOptions& options = {}, const Context& context = {}) const;
  TensorType infer(const QuantizedLinearInputs& in,
                   const QuantizedLinearOptions& options = {}) const;

  /// Writes the weights. A layer that is built from them, with rotates(), gives the same bits.
  void int8_weights(const LinearInt8Weights<Tensor>& out) const;
  LinearInt8Weights<TensorType> int8_weight_types() const;
  /// The same for a layer in int4, whose weight is then uint8 [N, K / 2]. Its int8_weights are its
  /// levels.
  void int4_weights(const LinearInt8Weights<Tensor>& out) const;
  LinearInt8Weights<TensorType> int4_weight_types() const;
  bool rotates() const;
  WeightFormat format() const;

  /// Writes the float32 [N, K] weight that the layer stands for, with rotation and smoothing
  /// undone.
  void dequantized_weight(const Tensor& out) const;

  /// The memory that the packed weights take.
  std::int64_t packed_bytes() const;

 private:
  friend class PackedLinear;
  friend class QuantizedLinearGroup;
  friend class QuantizedMlp;

  QuantizedLinear() = default;

  std::shared_ptr<const PackedLinear> packed_;
};

/// Inference without packing: the weights need no data either.
ONEPASS_API TensorType infer_quantized_linear(const QuantizedLinearWeights& weights,
                                              const QuantizedLinearInputs& in,
                                              const QuantizedLinearOptions& options = {});

/// For the calls that have no other option.
struct ResultOptions {
  DType dtype = DType::kNone;  ///< as in QuantizedLinearOptions
};

/// Layers that read the same rows, such as Q, K and V, as one product. The rows are quantized once,
/// and each result has the bits that its layer gives alone.
class ONEPASS_API QuantizedLinearGroup {
 public:
  static constexpr std::size_t kMaxLayers = 4;
  /// One entry for each layer. The rest are absent.
  template <class T>
  using Results = std::array<T, kMaxLayers>;

  /// The layers must have the same K, smooth_scale and rotation.
  explicit QuantizedLinearGroup(std::span<const QuantizedLinear> layers);

  /// There is no residual.
  void operator()(const QuantizedLinearInputs& in, const Results<Tensor>& out,
                  const ResultOptions& options = {}, const Context& context = {}) const;
  Results<TensorType> infer(const QuantizedLinearInputs& in,
                            const ResultOptions& options = {}) const;

  std::int64_t packed_bytes() const;

 private:
  Results<std::shared_ptr<const PackedLinear>> layers_;
};

/// Two products in one call. The float32 rows between them are never written out whole.
class ONEPASS_API QuantizedMlp {
 public:
  /// down(up(y)) + residual, where `up` has this activation and gate.
  QuantizedMlp(const QuantizedLinear& up, const QuantizedLinear& down, Activation activation,
               std::optional<Gate> gate = {});
  /// down(activation(gate(y)) * up(y)) + residual. gate and up must have the same shape,
  /// smooth_scale and rotation.
  QuantizedMlp(const QuantizedLinear& gate, const QuantizedLinear& up, const QuantizedLinear& down,
               Activation activation);

  void operator()(const QuantizedLinearInputs& in, const Tensor& out,
                  const ResultOptions& options = {}, const Context& context = {}) const;
  TensorType infer(const QuantizedLinearInputs& in, const ResultOptions& options = {}) const;

  std::int64_t packed_bytes() const;

 private:
  std::shared_ptr<const PackedLinear> gate_;
  std::shared_ptr<const PackedLinear> up_;
  std::shared_ptr<const PackedLinear> down_;
  Activation activation_;
  std::optional<Gate> half_;
};

}  // namespace onepass
