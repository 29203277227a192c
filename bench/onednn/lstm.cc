// The LSTM. oneDNN's int8 form takes one scale for x and h, fixed beforehand, so it does less than
// ours, which finds a scale for each row.

#include <cmath>

#include "contest.h"

namespace onepass::bench {
namespace {

constexpr DType kFloat = DType::kFloat32;
constexpr float kLargestInput = 2;

/// In oneDNN's axes: weights are [1, D, inputs, 4, H], and states [1, D, B, H].
struct Layer {
  dnnl::memory x, h0, c0, weight_ih, weight_hh, bias, y, h, c;
  float weight_limit;
  bool both_directions;
};

Layer make_layer(const Sizes& shape) {
  const std::int64_t steps = shape.at(0);
  const std::int64_t batch = shape.at(1);
  const std::int64_t inputs = shape.at(2);
  const std::int64_t units = shape.at(3);
  const std::int64_t directions = shape.at(4);
  const Sizes state{1, directions, batch, units};
  const float limit = 1 / std::sqrt(static_cast<float>(units));
  return {.x = random({steps, batch, inputs}, kFloat, Tag::tnc, 0, kLargestInput),
          .h0 = random(state, kFloat, Tag::ldnc, 0, 0.2F),
          .c0 = random(state, kFloat, Tag::ldnc, 0, 0.2F),
          .weight_ih = random({1, directions, inputs, 4, units}, kFloat, Tag::ldgoi, 0, limit),
          .weight_hh = random({1, directions, units, 4, units}, kFloat, Tag::ldgoi, 0, limit),
          .bias = random({1, directions, 4, units}, kFloat, Tag::ldgo, 0, limit),
          .y = empty({steps, batch, directions * units}, kFloat, Tag::tnc),
          .h = empty(state, kFloat, Tag::ldnc),
          .c = empty(state, kFloat, Tag::ldnc),
          .weight_limit = limit,
          .both_directions = directions == 2};
}

Call our_call(const Layer& layer, bool int8) {
  const Shape state = view(layer.h).shape.slice(1, 4);
  const auto dense = [](const dnnl::memory& memory, const Shape& shape) {
    return Tensor(memory.get_data_handle(), kFloat, shape);
  };
  const Shape gates{state[0], 4 * state[2], state[2]};
  const Lstm lstm(
      {dense(layer.weight_ih, gates.with(2, view(layer.x).shape[2])), dense(layer.weight_hh, gates),
       dense(layer.bias, gates.slice(0, 2))},
      {.direction = layer.both_directions ? Direction::kBidirectional : Direction::kForward,
       .quantize = int8 ? std::optional(QuantType::kInt8) : std::nullopt});
  const RecurrentInputs in{
      .x = view(layer.x), .h0 = dense(layer.h0, state), .c0 = dense(layer.c0, state)};
  const RecurrentResults<Tensor> out{view(layer.y), dense(layer.h, state), dense(layer.c, state)};
  return [layer, lstm, in, out] { lstm(in, out); };
}

Call their_call(const Layer& layer, bool int8) {
  constexpr float kScale = 127 / kLargestInput;
  constexpr int kShift = 128;
  dnnl::primitive_attr attributes;
  dnnl::memory x = layer.x;
  std::vector<Call> calls;
  if (int8) {
    attributes.set_rnn_data_qparams(kScale, kShift);
    // 7 bits cost the same as 8, whose sums saturate without VNNI.
    attributes.set_rnn_weights_qparams(0, {63 / layer.weight_limit});
    x = empty(layer.x.get_desc().get_dims(), DType::kUInt8, Tag::tnc);
    calls.push_back(copying(layer.x, x, attributes));
  }
  const auto any_layout = [&](const dnnl::memory& weights) {
    return dnnl::memory::desc(weights.get_desc().get_dims(), int8 ? Type::s8 : Type::f32, Tag::any);
  };
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  const dnnl::lstm_forward::primitive_desc description(
      engine(), dnnl::prop_kind::forward_inference,
      layer.both_directions ? dnnl::rnn_direction::bidirectional_concat
                            : dnnl::rnn_direction::unidirectional_left2right,
      x.get_desc(), layer.h0.get_desc(), layer.c0.get_desc(), any_layout(layer.weight_ih),
      any_layout(layer.weight_hh), layer.bias.get_desc(), layer.y.get_desc(), layer.h.get_desc(),
      layer.c.get_desc(), attributes);
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::library);
  const auto packed = [&](const dnnl::memory& weights, const dnnl::memory::desc& layout) {
    const dnnl::memory plain = empty(layout.get_dims(), kFloat, Tag::ldigo);
    dnnl::memory result(layout, engine());
    copying(weights, plain)();
    copying(plain, result, attributes)();
    return result;
  };
  calls.push_back(
      bound(dnnl::lstm_forward(description),
            {{DNNL_ARG_SRC_LAYER, x},
             {DNNL_ARG_SRC_ITER, layer.h0},
             {DNNL_ARG_SRC_ITER_C, layer.c0},
             {DNNL_ARG_WEIGHTS_LAYER, packed(layer.weight_ih, description.weights_layer_desc())},
             {DNNL_ARG_WEIGHTS_ITER, packed(layer.weight_hh, description.weights_iter_desc())},
             {DNNL_ARG_BIAS, layer.bias},
             {DNNL_ARG_DST_LAYER, layer.y},
             {DNNL_ARG_DST_ITER, layer.h},
             {DNNL_ARG_DST_ITER_C, layer.c},
             {DNNL_ARG_SCRATCHPAD, dnnl::memory(description.scratchpad_desc(), engine())}}));
  return in_turn(calls);
}

}  // namespace

Contest lstm_contest(const Sizes& shape, DType dtype) {
  const Layer layer = make_layer(shape);
  const bool int8 = dtype == DType::kInt8;
  Contest contest{.output = layer.y, .ours = our_call(layer, int8), .tolerance = int8 ? 0.2 : 1e-3};
  contest.offer("float32", [&] { return their_call(layer, false); });
  if (int8) contest.offer("int8", [&] { return their_call(layer, true); });
  return contest;
}

}  // namespace onepass::bench
