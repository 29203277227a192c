#include "cpu/recurrent/recurrent_layer.h"

#include "base/strided.h"
#include "runtime/float_mode.h"

namespace onepass {
namespace {

/// One direction's part of weights that have `rank` axes for each.
template <class View>
View part(const View& weights, int direction, int rank) {
  if (!weights || weights.shape.rank() == rank) return weights;
  return {bytes_of(weights) + direction * weights.stride(0) * size_of(weights.dtype),
          weights.dtype,
          weights.shape.slice(1, rank + 1),
          {weights.strides[1], weights.strides[2]}};
}

}  // namespace

PackedLayer::PackedLayer(const LayerShape& shape, const LayerWeights& weights) : shape_(shape) {
  constexpr int kForgetGate = 1;
  const FloatMode mode;
  for (int direction = 0; direction < shape.directions(); ++direction) {
    const auto pack = [&](const ConstTensor& matrix, const ConstTensor& scales,
                          const ConstTensor& bias, const GateOrder& order) {
      return PackedMatrix(shape.check,
                          {part(matrix, direction, 2), part(scales, direction, 1),
                           part(bias, direction, 1), shape.quantized()},
                          order);
    };
    Matrices& packed = matrices_[static_cast<std::size_t>(direction)];
    packed.input = pack(weights.input, weights.input_scale, weights.input_bias, shape.order);
    packed.hidden = pack(weights.hidden, weights.hidden_scale, weights.hidden_bias, shape.order);
    if (weights.projection) {
      packed.projection = pack(weights.projection, weights.projection_scale, {}, {shape.outputs});
    }
    packed.input.shift_bias(shape.order, kForgetGate, weights.forget_bias);
  }
}

RecurrentInt8Weights<TensorType> PackedLayer::int8_weight_types() const {
  if (!shape_.quantized()) shape_.check.bad_value("a layer in float has no int8 weights");
  const std::int64_t directions = shape_.directions();
  const std::int64_t rows = shape_.order.gates * shape_.order.units;
  const TensorType for_each_row{DType::kFloat32, {directions, rows}};
  RecurrentInt8Weights<TensorType> types{
      .weight_ih = {DType::kInt8, {directions, rows, shape_.inputs}},
      .weight_hh = {DType::kInt8, {directions, rows, shape_.outputs}},
      .weight_ih_scale = for_each_row,
      .weight_hh_scale = for_each_row,
      .bias_ih = for_each_row,
      .bias_hh = shape_.is_lstm() ? TensorType() : for_each_row};
  if (shape_.cell == Cell::kProjectedLstm) {
    types.weight_hr = {DType::kInt8, {directions, shape_.outputs, shape_.order.units}};
    types.weight_hr_scale = {DType::kFloat32, {directions, shape_.outputs}};
  }
  return types;
}

void PackedLayer::unpack(const RecurrentInt8Weights<Tensor>& out) const {
  for (int direction = 0; direction < shape_.directions(); ++direction) {
    const auto write = [&](const PackedMatrix& matrix, const GateOrder& order,
                           const Tensor& weights, const Tensor& scales, const Tensor& bias) {
      matrix.unpack(shape_.check, order, part(weights, direction, 2), part(scales, direction, 1),
                    part(bias, direction, 1));
    };
    const Matrices& packed = matrices(direction);
    write(packed.input, shape_.order, out.weight_ih, out.weight_ih_scale, out.bias_ih);
    write(packed.hidden, shape_.order, out.weight_hh, out.weight_hh_scale, out.bias_hh);
    if (out.weight_hr) {
      write(packed.projection, {shape_.outputs}, out.weight_hr, out.weight_hr_scale, {});
    }
  }
}

std::int64_t PackedLayer::bytes() const {
  const Matrices& one = matrices_[0];
  return shape_.directions() * (one.input.bytes() + one.hidden.bytes() + one.projection.bytes());
}

}  // namespace onepass
