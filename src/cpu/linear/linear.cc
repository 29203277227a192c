// The public faces of the int8 linear layers: one layer, a group and an MLP.

#include "onepass/linear.h"

#include "cpu/linear/linear_call.h"
#include "schema/linear.h"
#include "schema/restore.h"

namespace onepass {
namespace {

/// Every task reads whole rows of y, so only the residual may be the result's memory.
void check_memory(const Checker& check, const QuantizedLinearInputs& in, const Tensor& out,
                  const TensorType& type, const Context& context) {
  check.memory({{"y", in.y}, {"scale", in.scale}}, {{"out", out, type, false}}, context);
  if (in.residual) check.memory({{"residual", in.residual}}, {{"out", out, type}}, context);
}

void write_weights(const PackedLinear& layer, const LinearInt8Weights<Tensor>& out,
                   const LinearInt8Weights<TensorType>& types) {
  kLinear.memory({},
                 {{"weight", out.weight, types.weight},
                  {"bias", out.bias, types.bias},
                  {"weight_scale", out.weight_scale, types.weight_scale},
                  {"smooth_scale", out.smooth_scale, types.smooth_scale}},
                 {});
  layer.unpack(kLinear, out);
}

}  // namespace

QuantizedLinear::QuantizedLinear(const QuantizedLinearWeights& weights)
    : packed_(share<PackedLinear>(kLinear.op(), kLinear, weights)) {}

std::int64_t QuantizedLinear::packed_bytes() const { return packed_->bytes(); }

bool QuantizedLinear::rotates() const { return packed_->rotates(); }

LinearInt8Weights<TensorType> QuantizedLinear::int8_weight_types() const {
  return packed_->int8_weight_types();
}

void QuantizedLinear::int8_weights(const LinearInt8Weights<Tensor>& out) const {
  write_weights(*packed_, out, int8_weight_types());
}

WeightFormat QuantizedLinear::format() const { return packed_->format(); }

LinearInt8Weights<TensorType> QuantizedLinear::int4_weight_types() const {
  if (format() != WeightFormat::kInt4) kLinear.bad_value("a layer in int8 has no int4 weights");
  LinearInt8Weights<TensorType> types = int8_weight_types();
  types.weight = {DType::kUInt8, types.weight.shape.with(1, types.weight.shape[1] / 2)};
  return types;
}

void QuantizedLinear::int4_weights(const LinearInt8Weights<Tensor>& out) const {
  write_weights(*packed_, out, int4_weight_types());
}

void QuantizedLinear::dequantized_weight(const Tensor& out) const {
  kLinear.memory({}, {{"out", out, {DType::kFloat32, packed_->shape()}}}, {});
  look_up(*packed_, {}, out, {});
}

TensorType QuantizedLinear::infer(const QuantizedLinearInputs& in,
                                  const QuantizedLinearOptions& options) const {
  return infer_layer(packed_->shape(), in, options);
}

void QuantizedLinear::operator()(const QuantizedLinearInputs& in, const Tensor& out,
                                 const QuantizedLinearOptions& options,
                                 const Context& context) const {
  check_memory(kLinear, in, out, infer(in, options), context);
  LinearCall call(in);
  call.add_output(projection_of(*packed_, options.activation, options.gate), out);
  call.run(kLinear, context);
}

QuantizedLinearGroup::QuantizedLinearGroup(std::span<const QuantizedLinear> layers) {
  if (layers.empty() || layers.size() > kMaxLayers) {
    kGroup.bad_value("there must be from 1 to ", kMaxLayers, " layers, got ", layers.size());
  }
  for (std::size_t index = 0; index < layers.size(); ++index) {
    layers_[index] = layers[index].packed_;
    check_read_alike(kGroup, *layers_[0], *layers_[index]);
  }
}

std::int64_t QuantizedLinearGroup::packed_bytes() const {
  std::int64_t bytes = 0;
  for (const auto& layer : layers_) bytes += layer ? layer->bytes() : 0;
  return bytes;
}

QuantizedLinearGroup::Results<TensorType> QuantizedLinearGroup::infer(
    const QuantizedLinearInputs& in, const ResultOptions& options) const {
  if (in.residual) kGroup.bad_value("residual must be left out, as there are several results");
  const TensorType any = infer_product(kGroup, layers_[0]->shape()[1], kUnknown, in, options.dtype);
  Results<TensorType> types;
  for (std::size_t index = 0; index < kMaxLayers && layers_[index]; ++index) {
    types[index] = {any.dtype, any.shape.with(-1, layers_[index]->shape()[0])};
  }
  return types;
}

void QuantizedLinearGroup::operator()(const QuantizedLinearInputs& in, const Results<Tensor>& out,
                                      const ResultOptions& options, const Context& context) const {
  const Results<TensorType> types = infer(in, options);
  kGroup.memory({{"y", in.y}, {"scale", in.scale}},
                {{"0", out[0], types[0], false},
                 {"1", out[1], types[1], false},
                 {"2", out[2], types[2], false},
                 {"3", out[3], types[3], false}},
                context);
  LinearCall call(in);
  for (std::size_t index = 0; index < kMaxLayers && layers_[index]; ++index) {
    call.add_output(projection_of(*layers_[index]), out[index]);
  }
  call.run(kGroup, context);
}

QuantizedMlp::QuantizedMlp(const QuantizedLinear& up, const QuantizedLinear& down,
                           Activation activation, std::optional<Gate> gate)
    : up_(up.packed_), down_(down.packed_), activation_(activation), half_(gate) {
  hidden_projection(kMlp, nullptr, *up_, *down_, activation, gate);
}

QuantizedMlp::QuantizedMlp(const QuantizedLinear& gate, const QuantizedLinear& up,
                           const QuantizedLinear& down, Activation activation)
    : QuantizedMlp(up, down, activation) {
  gate_ = gate.packed_;
  hidden_projection(kMlp, gate_.get(), *up_, *down_, activation, {});
}

std::int64_t QuantizedMlp::packed_bytes() const {
  return (gate_ ? gate_->bytes() : 0) + up_->bytes() + down_->bytes();
}

TensorType QuantizedMlp::infer(const QuantizedLinearInputs& in,
                               const ResultOptions& options) const {
  return infer_product(kMlp, up_->shape()[1], down_->shape()[0], in, options.dtype);
}

void QuantizedMlp::operator()(const QuantizedLinearInputs& in, const Tensor& out,
                              const ResultOptions& options, const Context& context) const {
  check_memory(kMlp, in, out, infer(in, options), context);
  Projection hidden = projection_of(gate_ ? *gate_ : *up_, activation_, half_);
  if (gate_) hidden.up = {up_.get()};
  LinearCall call(in, hidden);
  call.add_output(projection_of(*down_), out);
  call.run(kMlp, context);
}

}  // namespace onepass
