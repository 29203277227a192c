#pragma once

#include <cstdint>
#include <memory>

#include "onepass/context.h"
#include "onepass/export.h"
#include "onepass/tensor.h"

namespace onepass {

struct QuantizedLinearWeights {
  ConstTensor weight{};  ///< [N, K] floats, stored as int8 with a scale for each of the N
  ConstTensor bias{};    ///< [N], optional
};

/// What the quantizing operators return.
struct QuantizedLinearInputs {
  ConstTensor y{};      ///< int8 [..., K]
  ConstTensor scale{};  ///< float32 [...]
};

struct QuantizedLinearOptions {
  DType dtype = DType::kNone;  ///< of the result; float32 by default
};

class PackedMatrix;

/// (y * scale) * weight' + bias, with the integer product exact. It owns a packed copy of the
/// weights and never changes, so threads can share it.
class ONEPASS_API QuantizedLinear {
 public:
  explicit QuantizedLinear(const QuantizedLinearWeights& weights);

  void operator()(const QuantizedLinearInputs& in, const Tensor& out,
                  const QuantizedLinearOptions& options = {}, const Context& context = {}) const;
  TensorType infer(const QuantizedLinearInputs& in,
                   const QuantizedLinearOptions& options = {}) const;

  /// The memory that the packed weights take.
  std::int64_t packed_bytes() const;

 private:
  std::shared_ptr<const PackedMatrix> packed_;
  Shape shape_;
};

/// Inference without packing: the weights need no data either.
ONEPASS_API TensorType infer_quantized_linear(const QuantizedLinearWeights& weights,
                                              const QuantizedLinearInputs& in,
                                              const QuantizedLinearOptions& options = {});

}  // namespace onepass
