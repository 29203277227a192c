#include "cpu/linear/packed_linear.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "cpu/quantize/quantize_kernels.h"
#include "cpu/simd/line.h"
#include "runtime/float_mode.h"
#include "schema/linear.h"

namespace onepass {

PackedLinear::PackedLinear(const Checker& check, const QuantizedLinearWeights& weights)
    : shape_(check_linear_weights(check, weights)),
      has_bias_(weights.bias),
      rotates_(weights.rotate) {
  check.memory({{"weight", weights.weight},
                {"bias", weights.bias},
                {"weight_scale", weights.weight_scale},
                {"smooth_scale", weights.smooth_scale}},
               {}, {});
  const FloatMode mode;
  const std::int64_t depth = shape_[1];
  MatrixSource source{weights.weight, weights.weight_scale, weights.bias, true, {}, rotates_};
  Buffer inverse;
  if (weights.smooth_scale) {
    smooth_ = allocate(check.op(), 4 * depth);
    inverse = allocate(check.op(), 4 * depth);
    Line(weights.smooth_scale, 0).read(depth, reinterpret_cast<float*>(smooth_.get()));
    std::transform(smooth_scale(), smooth_scale() + depth, reinterpret_cast<float*>(inverse.get()),
                   [&](const float& factor) {
                     if (!std::isnormal(factor) || !std::isnormal(1 / factor)) {
                       check.bad_value("smooth_scale must be finite and not zero, got ", factor,
                                       " at index ", &factor - smooth_scale());
                     }
                     return 1 / factor;
                   });
    source.multiplier = {inverse.get(), DType::kFloat32, {depth}};
  }
  matrix_ = PackedMatrix(check, source, {shape_[0]});
}

bool PackedLinear::reads_like(const PackedLinear& other) const {
  if (shape_[1] != other.shape_[1] || rotates_ != other.rotates_) return false;
  if (!smooth_ || !other.smooth_) return !smooth_ && !other.smooth_;
  return std::equal(smooth_scale(), smooth_scale() + shape_[1], other.smooth_scale());
}

LinearInt8Weights<TensorType> PackedLinear::int8_weight_types() const {
  const TensorType outputs{DType::kFloat32, {shape_[0]}};
  return {.weight = {DType::kInt8, shape_},
          .bias = has_bias_ ? outputs : TensorType(),
          .weight_scale = outputs,
          .smooth_scale = smooth_ ? TensorType{DType::kFloat32, {shape_[1]}} : TensorType()};
}

void PackedLinear::unpack(const Checker& check, const LinearInt8Weights<Tensor>& out) const {
  matrix_.unpack(check, {shape_[0]}, out.weight, out.weight_scale, out.bias);
  if (smooth_) Line(out.smooth_scale, 0).write(shape_[1], smooth_scale());
}

void PackedLinear::dequantize(const Checker& check, const Tensor& out) const {
  const FloatMode mode;
  const std::int64_t depth = shape_[1];
  const Buffer quantized = allocate(check.op(), shape_.elements());
  const Buffer floats = allocate(check.op(), 4 * (shape_[0] + depth));
  auto* const row = reinterpret_cast<float*>(floats.get());
  float* const scales = row + depth;
  matrix_.unpack(check, {shape_[0]}, {quantized.get(), DType::kInt8, shape_},
                 {scales, DType::kFloat32, {shape_[0]}}, {});
  for (std::int64_t index = 0; index < shape_[0]; ++index) {
    const auto* first = reinterpret_cast<const std::int8_t*>(quantized.get()) + index * depth;
    std::transform(first, first + depth, row,
                   [&](std::int8_t value) { return static_cast<float>(value) * scales[index]; });
    // The rotation is its own inverse.
    cpu::smooth_and_rotate({cpu::float_rows(row), {}, {}, rotates_}, depth, row);
    if (smooth_) std::transform(row, row + depth, smooth_scale(), row, std::multiplies());
    Line(out, index * out.stride(0) * 4).write(depth, row);
  }
}

}  // namespace onepass
