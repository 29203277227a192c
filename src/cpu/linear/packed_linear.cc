#include "cpu/linear/packed_linear.h"

#include <algorithm>
#include <cmath>

#include "cpu/simd/line.h"
#include "runtime/float_mode.h"
#include "schema/linear.h"

namespace onepass {

namespace {

PackedMatrix matrix_in(const Checker& check, const MatrixPart& part, const Shape& rows) {
  const ConstTensor& memory = part.memory;
  const WeightFormat format = PackedLinear::format_of(check, part);
  const std::int64_t bytes = PackedLinear::bytes_for(check, part.shape, format);
  if (memory.dtype != DType::kUInt8 || memory.shape != Shape{bytes} || memory.stride(0) != 1 ||
      memory.data == nullptr || reinterpret_cast<std::uintptr_t>(memory.data) % kCacheLine != 0) {
    check.bad_value("the packed weights must be ", bytes, " dense bytes on a cache line, got ",
                    memory.dtype, " ", memory.shape);
  }
  if (part.first < 0 || part.first % cpu::kPanel != 0 || rows[0] < 1 ||
      rows[0] > part.shape[0] - part.first || rows[1] != part.shape[1]) {
    check.bad_value("a matrix of ", part.shape, " has no panels of ", rows, " from ", part.first);
  }
  return {bytes_of(memory), part.shape, format == WeightFormat::kInt4, part.first};
}

}  // namespace

std::int64_t PackedLinear::bytes_for(const Checker& check, const Shape& shape,
                                     WeightFormat format) {
  check_linear_weights(check, {.weight = TensorType{DType::kFloat32, shape}, .format = format});
  check.fits("weight", shape);
  return PackedMatrix::quantized_bytes(shape, format == WeightFormat::kInt4);
}

WeightFormat PackedLinear::format_of(const Checker& check, const MatrixPart& part) {
  const bool is_int8 =
      part.memory.shape == Shape{bytes_for(check, part.shape, WeightFormat::kInt8)};
  return is_int8 ? WeightFormat::kInt8 : WeightFormat::kInt4;
}

void PackedLinear::write(const Checker& check, const QuantizedLinearWeights& rows,
                         const MatrixPart& part) {
  const PackedLinear written(check, rows, &part);
}

PackedLinear::PackedLinear(const Checker& check, const MatrixPart& part, std::int64_t count,
                           const ConstTensor& smooth_scale, const ConstTensor& bias,
                           std::shared_ptr<const void> owner)
    : shape_(check.matches({"weight", TensorType{DType::kInt8, part.shape}}, {kUnknown, kUnknown})
                 .with(0, count)),
      has_bias_(bias),
      rotates_(true),
      matrix_(matrix_in(check, part, shape_)),
      owner_(std::move(owner)) {
  check.required({"smooth_scale", smooth_scale});
  check.floats({"smooth_scale", smooth_scale}, {shape_[1]});
  check.floats({"bias", bias}, {count});
  check.memory({{"smooth_scale", smooth_scale}, {"bias", bias}}, {}, {});
  smooth_ = allocate(check.op(), 4 * shape_[1]);
  Line(smooth_scale, 0).read(shape_[1], reinterpret_cast<float*>(smooth_.get()));
  if (bias) matrix_.replace_bias(check, bias);
}

PackedLinear::PackedLinear(const Checker& check, const QuantizedLinearWeights& weights)
    : PackedLinear(check, weights, nullptr) {}

PackedLinear::PackedLinear(const Checker& check, const QuantizedLinearWeights& weights,
                           const MatrixPart* part)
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
  MatrixSource source{weights.weight,
                      weights.weight_scale,
                      weights.bias,
                      true,
                      {},
                      rotates_,
                      weights.format == WeightFormat::kInt4};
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
  if (part == nullptr) {
    matrix_ = PackedMatrix(check, source, {shape_[0]});
  } else {
    matrix_in(check, *part, shape_).fill(check, source, {shape_[0]});
  }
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

}  // namespace onepass
