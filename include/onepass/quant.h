#pragma once

// Quantization with one scale for each row (the last axis, of length D). Outputs must have the
// types that the operator's infer_ function returns.
//
// With `rotate`, a row is multiplied by a normalized Walsh-Hadamard matrix after smoothing, in
// blocks of 128 and then of descending powers of two. That spreads a large value over its block.

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "onepass/activation.h"
#include "onepass/context.h"
#include "onepass/export.h"
#include "onepass/tensor.h"

namespace onepass {

/// Quantized formats. The values are CANN's dst_type codes.
enum class QuantType : std::uint8_t {
  kInt8 = 2,
  kInt4 = 29,      ///< stored as uint8 [..., D/2], the even index in the low nibble
  kHiFloat8 = 34,  ///< stored as uint8
  kFloat8E5M2 = 35,
  kFloat8E4M3FN = 36,
};

/// "int8", "int4", "hifloat8", "float8_e5m2" or "float8_e4m3fn".
ONEPASS_API std::string_view name_of(QuantType type);

/// The format with this name, or with this CANN code in decimal. Throws Error if there is none.
ONEPASS_API QuantType quant_type_named(std::string_view name);

struct AddRmsNormDynamicQuantInputs {
  ConstTensor x1{};
  ConstTensor x2{};             ///< optional
  ConstTensor gamma{};          ///< [D]
  ConstTensor smooth_scale1{};  ///< [D], optional
  ConstTensor smooth_scale2{};  ///< [D], optional
  ConstTensor beta{};           ///< [D], optional
};

struct AddRmsNormDynamicQuantOptions {
  double epsilon = 1e-6;
  double gamma_offset = 0;
  /// Which of y1, y2, y3, y4 are on. Without a mask y1, y3 and y4 are, and y2 when both smoothing
  /// vectors are given.
  std::optional<std::array<bool, 4>> output_mask{};
  QuantType dst_type = QuantType::kInt8;
  double min_scale = 0;  ///< no scale is smaller, as where a graph clamps it
  bool rotate = false;
};

/// T is Tensor when running and TensorType when inferring.
template <class T>
struct AddRmsNormDynamicQuantResults {
  T y1{};  ///< quantized values of (y + beta) * smooth_scale1
  T y2{};  ///< quantized values of (y + beta) * smooth_scale2
  T y3{};  ///< y as float32
  T y4{};  ///< y in x1's type
  T x{};   ///< x1 + x2
  T scale1{};
  T scale2{};
};

/// y = rms_norm(x1 + x2) * gamma, quantized once or twice: CANN's AddRmsNormDynamicQuantV2.
ONEPASS_API void add_rms_norm_dynamic_quant(const AddRmsNormDynamicQuantInputs& in,
                                            const AddRmsNormDynamicQuantResults<Tensor>& out,
                                            const AddRmsNormDynamicQuantOptions& options = {},
                                            const Context& context = {});
ONEPASS_API AddRmsNormDynamicQuantResults<TensorType> infer_add_rms_norm_dynamic_quant(
    const AddRmsNormDynamicQuantInputs& in, const AddRmsNormDynamicQuantOptions& options = {});

struct DynamicQuantInputs {
  ConstTensor x{};
  ConstTensor smooth_scale{};  ///< [D], optional
};

struct DynamicQuantOptions {
  QuantType dst_type = QuantType::kInt8;
  bool rotate = false;
};

template <class T>
struct DynamicQuantResults {
  T y{};
  T scale{};
};

/// v = x * smooth_scale; scale = max|v| / Q; y = round(v / scale)
ONEPASS_API void dynamic_quant(const DynamicQuantInputs& in, const DynamicQuantResults<Tensor>& out,
                               const DynamicQuantOptions& options = {},
                               const Context& context = {});
ONEPASS_API DynamicQuantResults<TensorType> infer_dynamic_quant(
    const DynamicQuantInputs& in, const DynamicQuantOptions& options = {});

struct AddLayerNormDynamicQuantInputs {
  ConstTensor x1{};
  ConstTensor x2{};            ///< optional
  ConstTensor gamma{};         ///< [D], optional
  ConstTensor beta{};          ///< [D], optional
  ConstTensor smooth_scale{};  ///< [D], optional
};

struct AddLayerNormDynamicQuantOptions {
  double epsilon = 1e-5;
  bool return_normalized = false;
  bool return_sum = true;
  QuantType dst_type = QuantType::kInt8;
  bool rotate = false;
};

template <class T>
struct AddLayerNormDynamicQuantResults {
  T y{};
  T scale{};
  T normalized{};  ///< the norm's result in x1's type; on with return_normalized
  T x{};           ///< x1 + x2; on with return_sum
};

/// dynamic_quant of layer_norm(x1 + x2), which is not rounded to 16 bits in between.
ONEPASS_API void add_layer_norm_dynamic_quant(const AddLayerNormDynamicQuantInputs& in,
                                              const AddLayerNormDynamicQuantResults<Tensor>& out,
                                              const AddLayerNormDynamicQuantOptions& options = {},
                                              const Context& context = {});
ONEPASS_API AddLayerNormDynamicQuantResults<TensorType> infer_add_layer_norm_dynamic_quant(
    const AddLayerNormDynamicQuantInputs& in, const AddLayerNormDynamicQuantOptions& options = {});

/// The first four are gated_activation's.
struct ActivationDynamicQuantInputs {
  ConstTensor x{};
  ConstTensor bias{};
  ConstTensor up{};
  ConstTensor up_bias{};
  ConstTensor smooth_scale{};  ///< [D], optional
};

struct ActivationDynamicQuantOptions {
  Activation activation = Activation::kNone;  ///< must be set
  std::optional<Gate> gate{};  ///< the half of x that is activated. Without it, all of x is.
  QuantType dst_type = QuantType::kInt8;
  bool rotate = false;
};

/// dynamic_quant of activation(x + bias) or, with `gate` or `up`, of gated_activation.
ONEPASS_API void activation_dynamic_quant(const ActivationDynamicQuantInputs& in,
                                          const DynamicQuantResults<Tensor>& out,
                                          const ActivationDynamicQuantOptions& options,
                                          const Context& context = {});
ONEPASS_API DynamicQuantResults<TensorType> infer_activation_dynamic_quant(
    const ActivationDynamicQuantInputs& in, const ActivationDynamicQuantOptions& options);

/// The absolute maximum of each of a layer's K input channels: both, or neither.
struct SmoothingScaleInputs {
  ConstTensor input_max{};   ///< [K], over calibration data
  ConstTensor weight_max{};  ///< [K], over the weights of all layers that read the input
};

/// Fills in the float32 [K] smooth_scale that goes with `rotate`: fixed pseudo-random signs, times
/// SmoothQuant's factors if the maxima are given.
ONEPASS_API void smoothing_scale(const SmoothingScaleInputs& in, const Tensor& scale);

struct DequantizeInputs {
  ConstTensor y{};
  ConstTensor scale{};  ///< float32, y's shape without its last axis
};

struct DequantizeOptions {
  std::optional<QuantType> src_type{};  ///< needed when y is uint8
};

/// x = y * scale, as float32.
ONEPASS_API void dequantize(const DequantizeInputs& in, const Tensor& x,
                            const DequantizeOptions& options = {}, const Context& context = {});
ONEPASS_API TensorType infer_dequantize(const DequantizeInputs& in,
                                        const DequantizeOptions& options = {});

}  // namespace onepass
