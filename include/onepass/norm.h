#pragma once

// The four row norms. gamma, beta and bias are optional and may have any shape that broadcasts to
// the input's. Outputs must have the types that the operator's infer_ function returns.

#include "onepass/context.h"
#include "onepass/export.h"
#include "onepass/tensor.h"

namespace onepass {

/// T is Tensor when running and TensorType when inferring.
template <class T>
struct NormResults {
  T y{};
  T mean{};      ///< float32; on with return_stats
  T variance{};  ///< float32, biased, without epsilon; on with return_stats
};

template <class T>
struct AddNormResults {
  T y{};
  T x{};  ///< x1 + x2 + bias; on with return_sum
};

struct LayerNormInputs {
  ConstTensor x{};
  ConstTensor gamma{};
  ConstTensor beta{};
};

struct LayerNormOptions {
  double epsilon = 1e-5;
  int axis = -1;  ///< the norm covers this axis and all after it
  bool return_stats = false;
  double gamma_offset = 0;     ///< the norm multiplies by gamma + gamma_offset
  DType dtype = DType::kNone;  ///< of y; the input's by default
};

/// y = (x - mean) / sqrt(variance + epsilon) * gamma + beta
ONEPASS_API void layer_norm(const LayerNormInputs& in, const NormResults<Tensor>& out,
                            const LayerNormOptions& options = {}, const Context& context = {});
ONEPASS_API NormResults<TensorType> infer_layer_norm(const LayerNormInputs& in,
                                                     const LayerNormOptions& options = {});

struct RmsNormInputs {
  ConstTensor x{};
  ConstTensor gamma{};
};

struct RmsNormOptions {
  double epsilon = 1e-6;
  int axis = -1;
  double gamma_offset = 0;
  DType dtype = DType::kNone;
};

/// y = x / sqrt(mean(x^2) + epsilon) * gamma
ONEPASS_API void rms_norm(const RmsNormInputs& in, const Tensor& y,
                          const RmsNormOptions& options = {}, const Context& context = {});
ONEPASS_API TensorType infer_rms_norm(const RmsNormInputs& in, const RmsNormOptions& options = {});

struct AddLayerNormInputs {
  ConstTensor x1{};
  ConstTensor x2{};
  ConstTensor gamma{};
  ConstTensor beta{};
  ConstTensor bias{};
};

struct AddLayerNormOptions {
  double epsilon = 1e-5;
  bool return_sum = true;
  double gamma_offset = 0;
  DType dtype = DType::kNone;  ///< of y and x; x1's by default
};

/// layer_norm, over the last axis, of the float32 sum x = x1 + x2 + bias.
ONEPASS_API void add_layer_norm(const AddLayerNormInputs& in, const AddNormResults<Tensor>& out,
                                const AddLayerNormOptions& options = {},
                                const Context& context = {});
ONEPASS_API AddNormResults<TensorType> infer_add_layer_norm(
    const AddLayerNormInputs& in, const AddLayerNormOptions& options = {});

struct AddRmsNormInputs {
  ConstTensor x1{};
  ConstTensor x2{};
  ConstTensor gamma{};
  ConstTensor bias{};
};

struct AddRmsNormOptions {
  double epsilon = 1e-6;
  bool return_sum = true;
  double gamma_offset = 0;
  DType dtype = DType::kNone;
};

/// rms_norm, over the last axis, of the float32 sum x = x1 + x2 + bias.
ONEPASS_API void add_rms_norm(const AddRmsNormInputs& in, const AddNormResults<Tensor>& out,
                              const AddRmsNormOptions& options = {}, const Context& context = {});
ONEPASS_API AddNormResults<TensorType> infer_add_rms_norm(const AddRmsNormInputs& in,
                                                          const AddRmsNormOptions& options = {});

}  // namespace onepass
