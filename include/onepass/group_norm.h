#pragma once

#include <cstdint>

#include "onepass/activation.h"
#include "onepass/context.h"
#include "onepass/export.h"
#include "onepass/norm.h"
#include "onepass/tensor.h"

namespace onepass {

struct GroupNormInputs {
  ConstTensor x{};      ///< [N, C, *], of rank 2 to 5; channels-last is told from its strides
  ConstTensor gamma{};  ///< [C] or [N, C], optional
  ConstTensor beta{};   ///< likewise
  ConstTensor bias{};   ///< likewise; added to x first
};

struct GroupNormOptions {
  std::int64_t num_groups = 0;  ///< must be set, and divide C
  double epsilon = 1e-5;
  double gamma_offset = 0;
  Activation activation = Activation::kNone;  ///< any but kSigmoid
  bool return_stats = false;                  ///< mean and variance, [N, num_groups]
};

/// layer_norm's formula over each sample's groups of C / num_groups channels, then the activation.
ONEPASS_API void group_norm(const GroupNormInputs& in, const NormResults<Tensor>& out,
                            const GroupNormOptions& options, const Context& context = {});
ONEPASS_API NormResults<TensorType> infer_group_norm(const GroupNormInputs& in,
                                                     const GroupNormOptions& options);

/// The dense strides that keep x's layout. y may have any strides, but these are the fast ones.
ONEPASS_API Strides group_norm_strides(const ConstTensor& x);

}  // namespace onepass
