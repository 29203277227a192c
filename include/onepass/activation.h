#pragma once

// Gated activations. The output must have the type that the operator's infer_ function returns.

#include <cstdint>
#include <string_view>

#include "onepass/context.h"
#include "onepass/export.h"
#include "onepass/tensor.h"

namespace onepass {

enum class Activation : std::uint8_t {
  kNone,
  kGeluTanh,
  kGelu,  ///< the exact form, with erf
  kSilu,
  kRelu,
  kSigmoid,
  kQuickGelu,  ///< x * sigmoid(1.702 x)
};

/// "none", "gelu_tanh", "gelu", "silu", "relu", "sigmoid" or "quick_gelu".
ONEPASS_API std::string_view name_of(Activation activation);

/// The activation with this name, which is not "none". Throws Error if there is none.
ONEPASS_API Activation activation_named(std::string_view name);

/// Which half of the last axis is activated.
enum class Gate : std::uint8_t { kFirst, kSecond };

/// "first" or "second". Throws Error for any other name.
ONEPASS_API Gate gate_named(std::string_view name);

struct GatedActivationInputs {
  ConstTensor x{};        ///< [..., 2H]; with `up`, the gate alone: [..., H]
  ConstTensor bias{};     ///< as long as x's last axis, optional
  ConstTensor up{};       ///< x's shape, optional
  ConstTensor up_bias{};  ///< [H], optional
};

struct GatedActivationOptions {
  Activation activation = Activation::kNone;  ///< must be set
  Gate gate = Gate::kFirst;
};

/// y = activation(gate + its bias) * (up + its bias)
ONEPASS_API void gated_activation(const GatedActivationInputs& in, const Tensor& y,
                                  const GatedActivationOptions& options,
                                  const Context& context = {});
ONEPASS_API TensorType infer_gated_activation(const GatedActivationInputs& in,
                                              const GatedActivationOptions& options);

struct BiasGateGeluInputs {
  ConstTensor x{};     ///< [..., 2H]
  ConstTensor bias{};  ///< [2H], optional
};

/// gated_activation with the tanh form of GELU on the first half: CANN's BiasGateGelu.
ONEPASS_API void bias_gate_gelu(const BiasGateGeluInputs& in, const Tensor& y,
                                const Context& context = {});
ONEPASS_API TensorType infer_bias_gate_gelu(const BiasGateGeluInputs& in);

}  // namespace onepass
