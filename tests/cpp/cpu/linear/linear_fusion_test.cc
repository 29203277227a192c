// QuantizedLinear on float rows and with its epilogue, groups, MLPs and the portable weights.

#include <algorithm>
#include <cmath>

#include "support/reference.h"
#include "support/tester.h"

namespace onepass::testing {
namespace {

using DType::kFloat32;

/// A layer, with the floats that it was made of.
struct Layer {
  Layer(Random& random, std::int64_t outputs, const Array& smooth_scale, bool rotate = true)
      : weight(random.normal(random.pick(kFloatTypes), {outputs, smooth_scale.shape()[0]}, 0, 0.1)),
        bias(random.chance() ? random.normal(kFloat32, {outputs}) : Array()),
        smooth(smooth_scale),
        linear({weight.view(), bias.view(), {}, smooth.view(), rotate}) {}

  Array weight;
  Array bias;
  Array smooth;
  QuantizedLinear linear;
};

Array smoothing(Random& random, std::int64_t width) {
  Values factors = random.normal(kFloat32, {width}).values();
  for (double& factor : factors) factor += std::copysign(0.5, factor);
  return {kFloat32, {width}, factors};
}

/// weight, bias, weight_scale and smooth_scale.
Arrays portable(const QuantizedLinear& linear) {
  const auto types = linear.int8_weight_types();
  Arrays arrays{Array(types.weight), Array(types.bias), Array(types.weight_scale),
                Array(types.smooth_scale)};
  linear.int8_weights({arrays[0].view(), arrays[1].view(), arrays[2].view(), arrays[3].view()});
  return arrays;
}

/// The quantized values and scales of rows as a layer quantizes them.
Arrays quantized(const Layer& layer, const Array& x) {
  const auto types = infer_dynamic_quant({x.view()});
  Arrays rows{Array(types.y), Array(types.scale)};
  dynamic_quant({x.view(), layer.smooth.view()}, {rows[0].view(), rows[1].view()},
                {.rotate = layer.linear.rotates()});
  return rows;
}

Array call(const QuantizedLinear& linear, const QuantizedLinearInputs& in,
           const QuantizedLinearOptions& options = {}) {
  Array result(linear.infer(in, options));
  linear(in, result.view(), options);
  return result;
}

/// The integer products, scaled and with their bias.
Expected products(const Layer& layer, const Array& x) {
  const Arrays rows = quantized(layer, x);
  const Arrays weights = portable(layer.linear);
  const Values a = rows[0].values();
  const Values b = weights[0].values();
  const Values scales = weights[2].values();
  const Values bias = layer.bias.broadcast(weights[2].shape(), 0);
  const auto depth = static_cast<std::size_t>(x.shape()[-1]);
  Expected result;
  std::size_t first = 0;
  for (const double scale : rows[1].values()) {
    for (std::size_t column = 0; column < scales.size(); ++column) {
      double sum = 0;
      for (std::size_t k = 0; k < depth; ++k) sum += a[first + k] * b[column * depth + k];
      sum *= scale * scales[column];
      result.exact.push_back(sum + bias[column]);
      result.slack.push_back(2e-7 * (std::abs(sum) + std::abs(result.exact.back())));
    }
    first += depth;
  }
  return result;
}

Expected finished(const Expected& z, std::size_t width, const QuantizedLinearOptions& options,
                  const Values& residual) {
  Expected y;
  for (std::size_t i = 0; i < residual.size(); ++i) {
    const std::size_t first = options.gate ? i / width * 2 * width + i % width : i;
    const std::size_t gate = options.gate == Gate::kSecond ? first + width : first;
    const std::size_t other = options.gate == Gate::kFirst ? first + width : first;
    const double up = options.gate ? z.exact[other] : 1;
    const double active = activation_reference(options.activation, z.exact[gate]);
    const bool activates = options.activation != Activation::kNone;
    // No activation has a slope above 1.13.
    const double slack = activates
                             ? 2e-6 * std::max(1.0, std::abs(z.exact[gate])) + 1.13 * z.slack[gate]
                             : z.slack[gate];
    y.exact.push_back(active * up + residual[i]);
    y.slack.push_back(slack * std::abs(up) +
                      (options.gate ? z.slack[other] * std::abs(active) : 0));
  }
  return y;
}

Scenario one_layer(Random& random, const Shape& shape, std::int64_t width) {
  QuantizedLinearOptions options{random.pick(kFloatTypes),
                                 static_cast<Activation>(random.below(6))};
  if (options.activation != Activation::kNone && random.chance()) {
    options.gate = random.chance() ? Gate::kFirst : Gate::kSecond;
  }
  const Layer layer(random, options.gate ? 2 * width : width, smoothing(random, shape[-1]),
                    random.below(4) > 0);
  const Array x = random.normal(random.pick(kFloatTypes), shape);
  const TensorType type{options.dtype, shape.with(-1, width)};
  const Array residual = random.chance() ? random.normal(type.dtype, type.shape) : Array();
  return {
      .inputs = {x, residual},
      .outputs = {type},
      .run =
          [=](const Inputs& in, const Outputs& out, const Context& context) {
            layer.linear({in[0], {}, in[1]}, out[0], options, context);
          },
      .check =
          [=](const Arrays& out) {
            const Expected y = finished(products(layer, x), static_cast<std::size_t>(width),
                                        options, residual.broadcast(type.shape, 0));
            expect_within(out[0], y.exact, y.slack, "result");
            const Arrays rows = quantized(layer, x);
            EXPECT_TRUE(out[0] == call(layer.linear,
                                       {rows[0].view(), rows[1].view(), residual.view()}, options));
          },
      .in_place = shape[-1] == width ? 0U : 1U};
}

Scenario group(Random& random, const Shape& shape) {
  const Array smooth = smoothing(random, shape[-1]);
  const std::vector layers{Layer(random, 144, smooth).linear, Layer(random, 7, smooth).linear,
                           Layer(random, 70, smooth).linear};
  const QuantizedLinearGroup joined(layers);
  const Array x = random.normal(kFloat32, shape);
  const auto types = joined.infer({x.view()});
  return {.inputs = {x},
          .outputs = {types.begin(), types.end()},
          .run =
              [=](const Inputs& in, const Outputs& out, const Context& context) {
                joined({in[0]}, {out[0], out[1], out[2], out[3]}, {}, context);
              },
          .check =
              [=](const Arrays& out) {
                for (std::size_t i = 0; i < layers.size(); ++i) {
                  EXPECT_TRUE(out[i] == call(layers[i], {x.view()})) << "layer " << i;
                }
              }};
}

/// `gating` is 0 for none, 1 for the second half, and 2 for a layer.
Scenario mlp(Random& random, const Shape& shape, std::int64_t hidden, int gating) {
  const Array smooth = smoothing(random, shape[-1]);
  const Layer gate(random, hidden, smooth);
  const Layer up(random, gating == 1 ? 2 * hidden : hidden, smooth);
  const Layer down(random, 40, smoothing(random, hidden));
  const QuantizedLinearOptions first{kFloat32, static_cast<Activation>(1 + random.below(5)),
                                     gating == 1 ? std::optional(Gate::kSecond) : std::nullopt};
  const QuantizedMlp both =
      gating == 2 ? QuantizedMlp(gate.linear, up.linear, down.linear, first.activation)
                  : QuantizedMlp(up.linear, down.linear, first.activation, first.gate);
  const Array x = random.normal(random.pick(kFloatTypes), shape);
  const Array residual = random.normal(x.dtype(), shape.with(-1, 40));
  return {.inputs = {x, residual},
          .outputs = {residual.type()},
          .run = [=](const Inputs& in, const Outputs& out,
                     const Context& context) { both({in[0], {}, in[1]}, out[0], {}, context); },
          .check =
              [=](const Arrays& out) {
                Array rows = call((gating == 2 ? gate : up).linear, {x.view()},
                                  gating == 2 ? QuantizedLinearOptions{kFloat32} : first);
                if (gating == 2) {
                  const Array other = call(up.linear, {x.view()}, {kFloat32});
                  gated_activation({.x = rows.view(), .up = other.view()}, rows.view(),
                                   {first.activation});
                }
                EXPECT_TRUE(out[0] ==
                            call(down.linear, {rows.view(), {}, residual.view()}, {x.dtype()}));
              },
          .in_place = 1};
}

TEST(LinearFusion, EveryTailLength) {
  for (const std::int64_t length : tail_lengths()) {
    SCOPED_TRACE(length);
    Random random(length);
    test_instruction_sets(one_layer(random, {1 + length % 5, length}, 132 - length));
    test_instruction_sets(mlp(random, {2, 132 - length}, length, static_cast<int>(length % 3)));
  }
}

TEST(LinearFusion, AnyRankLayoutAndThreadCount) {
  Random random(0);
  int gating = 0;
  for (const Shape& shape : {Shape{203}, Shape{0, 9}, Shape{2, 3, 4, 141}, Shape{131, 72}}) {
    SCOPED_TRACE(to_string(shape));
    test_everywhere(one_layer(random, shape, 150));
    test_everywhere(group(random, shape));
    test_everywhere(mlp(random, shape, 139, gating++ % 3));
  }
}

TEST(LinearFusion, RowsDoNotDependOnTheirBatch) {
  Random random(1);
  expect_rows_as_if_alone(one_layer(random, {70, 150}, 90));
  expect_rows_as_if_alone(group(random, {70, 150}));
  expect_rows_as_if_alone(mlp(random, {70, 150}, 200, 2));
}

TEST(LinearFusion, TheErrorAgainstTheFloatLayerIsThatOfTwoRoundings) {
  constexpr std::size_t kDepth = 200;
  Random random(0);
  const Layer layer(random, 33, smoothing(random, kDepth));
  const Array x = random.normal(kFloat32, {kDepth});
  const Values inputs = x.values();
  const Values weights = layer.weight.values();
  const Arrays row = quantized(layer, x);
  const Arrays stored = portable(layer.linear);
  const Values row_quantized = row[0].values();
  const Values int8_weights = stored[0].values();
  Values exact = layer.bias.broadcast({33}, 0);
  Values slack = stored[2].values();
  for (std::size_t n = 0; n < exact.size(); ++n) {
    double steps = 0;
    for (std::size_t k = 0; k < kDepth; ++k) {
      exact[n] += inputs[k] * weights[n * kDepth + k];
      steps += std::abs(row_quantized[k]) + std::abs(int8_weights[n * kDepth + k]) + 0.5;
    }
    slack[n] *= 0.51 * steps * row[1].values()[0];
  }
  expect_within(call(layer.linear, {x.view()}), exact, slack, "result");
}

TEST(LinearFusion, TheWeightsComeBackAndBuildTheSameLayer) {
  Random random(0);
  const Layer layer(random, 37, smoothing(random, 203));
  const Arrays stored = portable(layer.linear);
  Values inverse = layer.smooth.broadcast(layer.weight.shape(), 1);
  for (double& factor : inverse) factor = 1 / factor;
  Values smoothed = layer.weight.values();
  std::ranges::transform(smoothed, inverse, smoothed.begin(), std::multiplies());
  Values sizes = smoothed;
  for (double& size : sizes) size = std::abs(size);
  check_quantized(stored[0], stored[2], QuantType::kInt8, rotated(smoothed, 203),
                  rotated(sizes, 203, true));
  EXPECT_TRUE(stored[1] == layer.bias && stored[3] == layer.smooth);

  const Array x = random.normal(kFloat32, {3, 203});
  test_everywhere({.inputs = {stored[0], stored[1], stored[2], stored[3], x},
                   .outputs = {{kFloat32, {3, 37}}, stored[0].type(), {kFloat32, {37, 203}}},
                   .run =
                       [&](const Inputs& in, const Outputs& out, const Context& context) {
                         const QuantizedLinear again({in[0], in[1], in[2], in[3], true});
                         again({in[4]}, out[0], {}, context);
                         if (context.plan_only != nullptr) return;
                         Arrays rest = stored;
                         again.int8_weights(
                             {out[1], rest[1].view(), rest[2].view(), rest[3].view()});
                         again.dequantized_weight(out[2]);
                       },
                   .check =
                       [&](const Arrays& out) {
                         EXPECT_TRUE(out[0] == call(layer.linear, {x.view()}));
                         EXPECT_TRUE(out[1] == stored[0]);
                         expect_within(out[2], layer.weight.values(), {0.02}, "weight");
                       }});
}

TEST(LinearFusion, LayersThatDoNotFitAreRefused) {
  Random random(0);
  const Array smooth = smoothing(random, 8);
  const QuantizedLinear a = Layer(random, 7, smooth).linear;
  const auto refused = [](const std::function<void()>& body, const std::string& text) {
    expect_error(body, Error::Kind::kValue, text);
  };
  const auto joined = [&](const Layer& other) {
    QuantizedLinearGroup(std::vector{a, other.linear});
  };
  refused([&] { joined({random, 7, smoothing(random, 9)}); }, "as many inputs, got 8 and 9");
  refused([&] { joined({random, 7, smoothing(random, 8)}); }, "same smooth_scale");
  refused([&] { joined({random, 7, smooth, false}); }, "same smooth_scale and rotation");
  refused([&] { QuantizedLinearGroup(std::vector(5, a)); }, "from 1 to 4 layers, got 5");
  refused([&] { QuantizedMlp(a, a, Activation::kRelu); }, "the 7 results of up, got 8");
  refused([&] { QuantizedMlp(a, a, Activation::kRelu, Gate::kFirst); }, "even number of outputs");
  refused([&] { QuantizedMlp(a, a, Activation::kNone); }, "activation must be");
  const Array square = random.normal(kFloat32, {2, 2});
  const Array zero(kFloat32, {2}, {1, 0});
  refused([&] { QuantizedLinear({.weight = square.view(), .smooth_scale = zero.view()}); },
          "smooth_scale must be finite and not zero, got 0 at index 1");
  Array x = square;
  refused([&] { QuantizedLinear({square.view()})({x.view()}, x.view()); }, "overlaps y");
  const Array lowest(DType::kInt8, {1, 1 << 17}, Values(1 << 17, -128));
  const Array one(kFloat32, {1}, {1});
  refused([&] { QuantizedLinear({lowest.view(), {}, one.view()}); }, "must not hold -128");
}

}  // namespace
}  // namespace onepass::testing
