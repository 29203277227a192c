// The public faces of the recurrent layers: LSTM, GRU and dynamic_rnn_v2.

#include "onepass/recurrent.h"

#include <optional>
#include <utility>

#include "base/strided.h"
#include "cpu/recurrent/recurrent_call.h"
#include "schema/cann_lstm.h"

namespace onepass {
namespace {

/// Checker::memory lets a state be exactly any input. Only h0 and c0 are read before it is written.
void check_states_apart(const Checker& check, const RecurrentInputs& in, Result h, Result c,
                        const Context& context) {
  h.in_place = c.in_place = false;
  if (in.x.data == h.tensor.data || in.x.data == c.tensor.data) {
    check.memory({{"x", in.x}}, {h, c}, context);
  }
}

std::shared_ptr<const PackedLayer> pack(const LayerShape& shape, const LayerWeights& weights) {
  shape.check.memory({{"weight_ih", weights.input},
                      {"weight_hh", weights.hidden},
                      {"weight_hr", weights.projection},
                      {shape.is_lstm() ? "bias" : "bias_ih", weights.input_bias},
                      {"bias_hh", weights.hidden_bias},
                      {"weight_ih_scale", weights.input_scale},
                      {"weight_hh_scale", weights.hidden_scale},
                      {"weight_hr_scale", weights.projection_scale}},
                     {}, {});
  return share<PackedLayer>(shape.check.op(), shape, weights);
}

}  // namespace

RecurrentLayer::RecurrentLayer(std::shared_ptr<const PackedLayer> packed)
    : packed_(std::move(packed)) {}

Lstm::Lstm(const LstmWeights& weights, const LstmOptions& options)
    : RecurrentLayer(
          pack(check_lstm(kLstmLayer, weights, options), layer_weights(weights, options))) {}

Gru::Gru(const GruWeights& weights, const GruOptions& options)
    : RecurrentLayer(pack(check_gru(kGruLayer, weights, options), layer_weights(weights))) {}

std::int64_t RecurrentLayer::packed_bytes() const { return packed_->bytes(); }

RecurrentInt8Weights<TensorType> RecurrentLayer::int8_weight_types() const {
  return packed_->int8_weight_types();
}

void RecurrentLayer::int8_weights(const RecurrentInt8Weights<Tensor>& out) const {
  const auto types = int8_weight_types();
  packed_->shape().check.memory({},
                                {{"weight_ih", out.weight_ih, types.weight_ih},
                                 {"weight_hh", out.weight_hh, types.weight_hh},
                                 {"weight_hr", out.weight_hr, types.weight_hr},
                                 {"weight_ih_scale", out.weight_ih_scale, types.weight_ih_scale},
                                 {"weight_hh_scale", out.weight_hh_scale, types.weight_hh_scale},
                                 {"weight_hr_scale", out.weight_hr_scale, types.weight_hr_scale},
                                 {"bias_ih", out.bias_ih, types.bias_ih},
                                 {"bias_hh", out.bias_hh, types.bias_hh}},
                                {});
  packed_->unpack(out);
}

RecurrentResults<TensorType> RecurrentLayer::infer(const RecurrentInputs& in,
                                                   const RecurrentOptions& options) const {
  return infer_layer(packed_->shape(), in, options);
}

void RecurrentLayer::operator()(const RecurrentInputs& in, const RecurrentResults<Tensor>& out,
                                const RecurrentOptions& options, const Context& context) const {
  const LayerShape& shape = packed_->shape();
  const auto types = infer(in, options);
  const Result h{"h", out.h, types.h};
  const Result c{"c", out.c, types.c};
  shape.check.memory({{"x", in.x}, {"lengths", in.lengths}, {"h0", in.h0}, {"c0", in.c0}},
                     {{"y", out.y, types.y, false}, h, c}, context);
  check_states_apart(shape.check, in, h, c, context);
  RecurrentCall call{in, out};
  if (options.batch_first) {
    call.in.x = swap_first_axes(in.x);
    call.out.y = swap_first_axes(out.y);
  }
  launch_recurrent(
      shape, call, "lengths", [&](const PackedLayer*& layer) { layer = packed_.get(); }, context);
}

void dynamic_rnn_v2(const DynamicRnnV2Inputs& in, const DynamicRnnV2Results<Tensor>& out,
                    const DynamicRnnV2Options& options, const Context& context) {
  const auto types = infer_dynamic_rnn_v2(in, options);
  const Result h{"output_h", out.output_h, types.output_h};
  const Result c{"output_c", out.output_c, types.output_c};
  kDynamicRnn.memory({{"x", in.x},
                      {"weight_input", in.weight_input},
                      {"weight_hidden", in.weight_hidden},
                      {"b", in.b},
                      {"seq_length", in.seq_length},
                      {"init_h", in.init_h},
                      {"init_c", in.init_c}},
                     {{"y", out.y, types.y, false},
                      h,
                      c,
                      {"i", out.i, types.i, false},
                      {"j", out.j, types.j, false},
                      {"f", out.f, types.f, false},
                      {"o", out.o, types.o, false},
                      {"tanhc", out.tanhc, types.tanhc, false}},
                     context);
  const RecurrentCall call{step_inputs(in),
                           {out.y, out.output_h, out.output_c},
                           {out.i, out.f, out.j, out.o, out.tanhc}};
  check_states_apart(kDynamicRnn, call.in, h, c, context);
  const LayerShape shape = check_dynamic_rnn(in, options);
  std::optional<PackedLayer> packed;
  const auto pack_now = [&](const PackedLayer*& layer) {
    layer = &packed.emplace(shape,
                            LayerWeights{.input = swap_first_axes(in.weight_input),
                                         .hidden = swap_first_axes(in.weight_hidden),
                                         .input_bias = in.b,
                                         .forget_bias = static_cast<float>(options.forget_bias)});
  };
  launch_recurrent(shape, call, kCannNames.lengths, pack_now, context);
}

}  // namespace onepass
