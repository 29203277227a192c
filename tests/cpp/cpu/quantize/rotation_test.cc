// The quantizers that rotate, or follow a LayerNorm or an activation.

#include <algorithm>
#include <cmath>

#include "support/reference.h"
#include "support/tester.h"

namespace onepass::testing {
namespace {

using DType::kFloat32;

/// `values` holds what is smoothed, and in its slack the sizes that the bounds grow with.
void check_staged(const Array& quantized, const Array& scales, QuantType type, Expected values,
                  const Shape& shape, const Array& smooth, bool rotate) {
  const Values factors = smooth.broadcast(shape, 1);
  for (std::size_t i = 0; i < factors.size(); ++i) {
    values.exact[i] *= factors[i];
    values.slack[i] *= std::abs(factors[i]);
  }
  if (rotate) values = {rotated(values.exact, shape[-1]), rotated(values.slack, shape[-1], true)};
  check_quantized(quantized, scales, type, values.exact, values.slack);
}

Expected with_own_sizes(const Values& values) {
  Expected expected{values, values};
  for (double& size : expected.slack) size = std::abs(size);
  return expected;
}

Array maybe(Random& random, DType dtype, const Shape& shape) {
  return random.chance() ? random.normal(dtype, shape) : Array();
}

Scenario rotating(const Array& x, const Array& smooth = {}, QuantType type = QuantType::kInt8) {
  const auto types = infer_dynamic_quant({x.view()}, {type});
  return {.inputs = {x, smooth},
          .outputs = {types.y, types.scale},
          .run =
              [=](const Inputs& in, const Outputs& out, const Context& context) {
                dynamic_quant({in[0], in[1]}, {out[0], out[1]}, {type, true}, context);
              },
          .check =
              [=](const Arrays& out) {
                check_staged(out[0], out[1], type, with_own_sizes(x.values()), x.shape(), smooth,
                             true);
              }};
}

Scenario after_rms_norm(Random& random, DType dtype, const Shape& shape) {
  const Shape row{shape[-1]};
  const Arrays in{random.normal(dtype, shape), maybe(random, dtype, shape),
                  random.normal(dtype, row),   random.normal(kFloat32, row),
                  maybe(random, dtype, row),   maybe(random, dtype, row)};
  const AddRmsNormDynamicQuantOptions options{.rotate = true};
  const auto t = infer_add_rms_norm_dynamic_quant(
      {in[0].view(), in[1].view(), in[2].view(), in[3].view(), in[4].view()}, options);
  const Values x = float32_sum(shape, {in.data(), &in[1]});
  const Expected y =
      norm_reference(x, shape[-1], false, 1e-6, in[2].broadcast(shape, 1), Values(x.size())).y;
  Expected shifted = with_own_sizes(y.exact);
  const Values beta = in[5].broadcast(shape, 0);
  for (std::size_t i = 0; i < beta.size(); ++i) {
    shifted.exact[i] += beta[i];
    shifted.slack[i] += std::abs(beta[i]);
  }
  return {.inputs = in,
          .outputs = {t.y1, t.y2, t.y3, t.y4, t.x, t.scale1, t.scale2},
          .run =
              [=](const Inputs& a, const Outputs& out, const Context& context) {
                add_rms_norm_dynamic_quant({a[0], a[1], a[2], a[3], a[4], a[5]},
                                           {out[0], out[1], out[2], out[3], out[4], out[5], out[6]},
                                           options, context);
              },
          .check =
              [=](const Arrays& out) {
                for (std::size_t k = 0; k < 2; ++k) {
                  if (out[k])
                    check_staged(out[k], out[5 + k], QuantType::kInt8, shifted, shape, in[3 + k],
                                 true);
                  expect_within(out[2 + k], y.exact, y.slack, "y");
                }
                expect_within(out[4], x, {0}, "x");
              },
          .in_place = 5};
}

Scenario after_layer_norm(Random& random, const Array& x1, bool adds) {
  const Shape& shape = x1.shape();
  const Shape row{shape[-1]};
  const Arrays in{x1, adds ? random.normal(x1.dtype(), shape) : Array(),
                  maybe(random, x1.dtype(), row), maybe(random, x1.dtype(), row),
                  maybe(random, kFloat32, row)};
  const AddLayerNormDynamicQuantOptions options{.return_normalized = true,
                                                .rotate = random.below(4) > 0};
  const auto types = infer_add_layer_norm_dynamic_quant({x1.view()}, options);
  const Values x = float32_sum(shape, {in.data(), &in[1]});
  const Expected y =
      norm_reference(x, shape[-1], true, 1e-5, in[2].broadcast(shape, 1), in[3].broadcast(shape, 0))
          .y;
  Expected sized = y;
  for (double& size : sized.slack) size /= 4e-6;
  return {.inputs = in,
          .outputs = {types.normalized, types.x, types.y, types.scale},
          .run =
              [=](const Inputs& a, const Outputs& out, const Context& context) {
                add_layer_norm_dynamic_quant({a[0], a[1], a[2], a[3], a[4]},
                                             {out[2], out[3], out[0], out[1]}, options, context);
              },
          .check =
              [=](const Arrays& out) {
                expect_within(out[0], y.exact, y.slack, "normalized");
                expect_within(out[1], x, {0}, "x");
                check_staged(out[2], out[3], QuantType::kInt8, sized, shape, in[4], options.rotate);
              },
          .in_place = 2};
}

/// `gating` is 0 for none, 1 and 2 for the halves, and 3 for `up`.
Scenario after_activation(Random& random, DType dtype, const Shape& shape, int gating) {
  const std::int64_t width = shape[-1];
  const bool halves = gating == 1 || gating == 2;
  const Shape wide = shape.with(-1, halves ? 2 * width : width);
  const Arrays in{random.normal(dtype, wide, 0, 3), maybe(random, dtype, {wide[-1]}),
                  gating == 3 ? random.normal(dtype, shape) : Array(),
                  gating == 3 ? maybe(random, kFloat32, {width}) : Array(),
                  maybe(random, kFloat32, {width})};
  ActivationDynamicQuantOptions options{static_cast<Activation>(1 + random.below(5))};
  if (halves) options.gate = gating == 1 ? Gate::kFirst : Gate::kSecond;
  options.rotate = random.below(4) > 0;
  const Values x = float32_sum(wide, {in.data(), &in[1]});
  const Values ups = float32_sum(shape, {&in[2], &in[3]});
  Expected y;
  for (std::int64_t i = 0; i < shape.elements(); ++i) {
    const auto at = [&](bool second) {
      return x[static_cast<std::size_t>(i / width * wide[-1] + i % width + (second ? width : 0))];
    };
    const double gate = at(gating == 2);
    const double up = halves ? at(gating == 1) : gating == 3 ? ups[static_cast<std::size_t>(i)] : 1;
    y.exact.push_back(activation_reference(options.activation, gate) * up);
    y.slack.push_back(std::max(1.0, std::abs(gate)) * std::abs(up));
  }
  const auto types = infer_dynamic_quant({TensorType{kFloat32, shape}});
  return {.inputs = in,
          .outputs = {types.y, types.scale},
          .run =
              [=](const Inputs& a, const Outputs& out, const Context& context) {
                activation_dynamic_quant({a[0], a[1], a[2], a[3], a[4]}, {out[0], out[1]}, options,
                                         context);
              },
          .check =
              [=](const Arrays& out) {
                check_staged(out[0], out[1], QuantType::kInt8, y, shape, in[4], options.rotate);
              }};
}

TEST(Rotation, EveryTailLength) {
  for (const std::int64_t length : tail_lengths()) {
    SCOPED_TRACE(length);
    Random random(length);
    const DType dtype = random.pick(kFloatTypes);
    const Shape shape{2, length + (random.chance() ? 128 : 0)};
    test_instruction_sets(
        rotating(random.normal(dtype, shape), maybe(random, kFloat32, {shape[1]})));
    if (length % 3 == 0) test_instruction_sets(after_rms_norm(random, dtype, shape));
    if (length % 3 == 1)
      test_instruction_sets(after_layer_norm(random, random.normal(dtype, shape), true));
    if (length % 3 == 2)
      test_instruction_sets(after_activation(random, dtype, shape, static_cast<int>(length % 4)));
  }
}

TEST(Rotation, AnyRankLayoutAndThreadCount) {
  Random random(0);
  int gating = 0;
  for (const Shape& shape : {Shape{255}, Shape{0, 5}, Shape{5, 3, 200}, Shape{140, 70}}) {
    SCOPED_TRACE(to_string(shape));
    const DType dtype = random.pick(kFloatTypes);
    test_everywhere(after_rms_norm(random, dtype, shape));
    test_everywhere(after_layer_norm(random, random.normal(dtype, shape), true));
    test_everywhere(after_activation(random, dtype, shape, gating++));
  }
}

TEST(Rotation, EveryCodeFormat) {
  Random random(0);
  for (const QuantType type :
       {QuantType::kInt4, QuantType::kFloat8E4M3FN, QuantType::kFloat8E5M2, QuantType::kHiFloat8}) {
    test_everywhere(rotating(random.normal(kFloat32, {3, 166}), {}, type));
  }
}

TEST(Rotation, RowsLongerThanASliceAndAwkwardOnes) {
  Random random(0);
  test_instruction_sets(
      after_layer_norm(random, random.normal(kFloat32, {2, 16384 + 200}, 100), true));
  test_instruction_sets(after_rms_norm(random, DType::kBFloat16, {1, 16384 + 3}));
  const Values rows = awkward_rows(200);
  test_instruction_sets(
      after_layer_norm(random, {kFloat32, {std::ssize(rows) / 200, 200}, rows}, false));
}

TEST(Rotation, RowsDoNotDependOnTheirBatch) {
  Random random(0);
  expect_rows_as_if_alone(after_rms_norm(random, kFloat32, {37, 200}));
  expect_rows_as_if_alone(
      after_layer_norm(random, {kFloat32, {37, 200}, mixed_rows(random, 37, 200)}, false));
  expect_rows_as_if_alone(after_activation(random, DType::kFloat16, {37, 200}, 3));
}

TEST(Rotation, ExtremeRowsStayApart) {
  constexpr std::int64_t kWidth = 160;
  Values rows(5 * kWidth, 1);
  std::fill_n(rows.begin(), kWidth, 0);
  rows[kWidth + 7] = NAN;
  rows[2 * kWidth + 150] = INFINITY;
  // Its sums would overflow if they came before the normalization.
  std::fill_n(rows.begin() + 3 * kWidth, kWidth, 2.9e37);
  test_instruction_sets(rotating({kFloat32, {5, kWidth}, rows}));
  const Arrays empty = run_plainly(rotating(Array({kFloat32, {2, 0}})));
  EXPECT_EQ(empty[1].values(), (Values{0, 0}));
}

TEST(Rotation, ALoudChannelIsSpreadOverItsBlock) {
  Values row(131);
  row[0] = row[128] = 1;
  Values expected(128, 16);
  expected.insert(expected.end(), {127, 127, 0});
  EXPECT_EQ(run_plainly(rotating({kFloat32, {131}, row}))[0].values(), expected);
}

TEST(Rotation, EveryInstructionSetGivesTheSameBits) {
  Random random(0);
  const Scenario scenario =
      rotating(random.normal(kFloat32, {8, 511}), random.normal(kFloat32, {511}));
  const Array scales = run_plainly(scenario)[1];
  for_each_instruction_set([&] { EXPECT_TRUE(run_plainly(scenario)[1] == scales); });
}

TEST(SmoothingScale, IsFixedSignsTimesSmoothQuantsFactors) {
  Array signs({kFloat32, {4}});
  smoothing_scale({}, signs.view());
  EXPECT_EQ(signs.values(), (Values{1, 1, 1, -1}));
  Array scale({kFloat32, {4}});
  const Array inputs(kFloat32, {4}, {16, 1, 0, 47});
  const Array weights(DType::kFloat16, {4}, {3, 3, 3, 3});
  smoothing_scale({inputs.view(), weights.view()}, scale.view());
  expect_within(scale, {1, 4, std::sqrt(32), -std::sqrt(16.0 / 47)}, {0}, "scale");
  expect_error([&] { smoothing_scale({inputs.view()}, scale.view()); }, Error::Kind::kValue,
               "both");
  expect_error([&] { smoothing_scale({signs.view(), weights.view()}, scale.view()); },
               Error::Kind::kValue, "input_max must be finite and not negative, got -1 at index 3");
}

}  // namespace
}  // namespace onepass::testing
