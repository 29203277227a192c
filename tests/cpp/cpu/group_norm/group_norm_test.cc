#include <cmath>

#include "support/reference.h"
#include "support/tester.h"

namespace onepass::testing {
namespace {

using DType::kFloat32;

constexpr std::array kActivations{Activation::kNone,     Activation::kSilu, Activation::kGelu,
                                  Activation::kGeluTanh, Activation::kRelu, Activation::kQuickGelu};

struct Grouped {
  Array x;
  Array gamma;
  Array beta;
  Array bias;
  GroupNormOptions options;
};

/// A parameter with axes of size 1 for x's pixels, so that it broadcasts.
Array over_pixels(const Array& parameter, const Shape& shape) {
  if (!parameter) return {};
  Shape sizes = parameter.shape();
  for (int axis = 2; axis < shape.rank(); ++axis) sizes.push_back(1);
  return {parameter.dtype(), sizes, parameter.values()};
}

Scenario scenario(const Grouped& call) {
  const Shape& shape = call.x.shape();
  const GroupNormOptions options = call.options;
  const Array bias = over_pixels(call.bias, shape);
  Values gamma = over_pixels(call.gamma, shape).broadcast(shape, 1);
  for (double& value : gamma) value += options.gamma_offset;
  NormReference expected =
      norm_reference(float32_sum(shape, {&call.x, &bias}),
                     shape.slice(1, shape.rank()).elements() / options.num_groups, true,
                     options.epsilon, gamma, over_pixels(call.beta, shape).broadcast(shape, 0));
  for (double& value : expected.y.exact) value = activation_reference(options.activation, value);
  const auto types = infer_group_norm({call.x.view()}, options);
  return {.inputs = {call.x, call.gamma, call.beta, call.bias},
          .outputs = {types.y, types.mean, types.variance},
          .run =
              [=](const Inputs& in, const Outputs& out, const Context& context) {
                group_norm({in[0], in[1], in[2], in[3]}, {out[0], out[1], out[2]}, options,
                           context);
              },
          .check =
              [=](const Arrays& out) {
                expect_within(out[0], expected.y.exact, expected.y.slack, "y");
                if (!options.return_stats) return;
                expect_within(out[1], expected.mean.exact, expected.mean.slack, "mean");
                expect_within(out[2], expected.variance.exact, expected.variance.slack, "variance");
              },
          .bases = {Layout::kAtEnd, Layout::kChannelsLast},
          .in_place = 1};
}

Grouped any_call(Random& random, const Shape& shape, std::int64_t groups) {
  const auto parameter = [&] {
    if (random.below(3) == 0) return Array();
    return random.normal(random.pick(kFloatTypes),
                         random.chance() ? Shape{shape[1]} : Shape{shape[0], shape[1]});
  };
  return {random.normal(random.pick(kFloatTypes), shape, 2),
          parameter(),
          parameter(),
          parameter(),
          {groups, 1e-5, random.chance() ? 1.0 : 0.0, random.pick(kActivations), random.chance()}};
}

TEST(GroupNorm, EveryTailLength) {
  Random random(1);
  for (const std::int64_t length : tail_lengths()) {
    SCOPED_TRACE(length);
    test_instruction_sets(scenario(any_call(random, {2, 6, length}, 2)));
    test_instruction_sets(
        scenario(any_call(random, {2, length, 37}, random.chance() ? 1 : length)));
  }
}

TEST(GroupNorm, RandomShapesAndOptions) {
  for (int seed = 0; seed < 150; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed);
    const std::int64_t groups = 1 + random.below(6);
    Shape shape{1 + random.below(3), groups * (1 + random.below(14))};
    for (std::int64_t axes = random.below(4); axes > 0; --axes)
      shape.push_back(1 + random.below(7));
    test_everywhere(scenario(any_call(random, shape, groups)));
  }
}

TEST(GroupNorm, EveryPlan) {
  Random random(2);
  for (const auto& [shape, groups] :
       std::vector<std::pair<Shape, std::int64_t>>{{{1, 6, 150, 160}, 1},
                                                   {{3, 96, 30, 31}, 32},
                                                   {{10, 64, 14, 14}, 8},
                                                   {{1, 1100, 131}, 1100},
                                                   {{0, 8, 4}, 2}}) {
    SCOPED_TRACE(to_string(shape));
    test_everywhere(scenario(any_call(random, shape, groups)));
  }
}

TEST(GroupNorm, SmallImagesAroundEveryLimit) {
  Random random(5);
  for (const auto& [shape, groups] :
       std::vector<std::pair<Shape, std::int64_t>>{{{5, 32, 2}, 32},
                                                   {{3, 96, 7, 7}, 32},
                                                   {{2, 128, 8, 8}, 128},
                                                   {{2, 129, 33}, 129},
                                                   {{2, 35, 65}, 5},
                                                   {{2, 35, 127}, 7},
                                                   {{1, 2048, 3}, 1},
                                                   {{1, 2049, 3}, 1},
                                                   {{1, 4100, 2}, 100},
                                                   {{1, 300, 127}, 2}}) {
    SCOPED_TRACE(to_string(shape));
    Grouped call = any_call(random, shape, groups);
    call.bias = {};
    call.x = random.normal(call.x.dtype(), shape);
    test_everywhere(scenario(call));
  }
}

TEST(GroupNorm, SmallGroupsThatDefeatAPivot) {
  // A pivot is taken from every eighth pixel, and those stand apart.
  constexpr std::int64_t kPixels = 64;
  Values values = Random(6).normal(kFloat32, {1, 6, kPixels}).values();
  for (std::size_t index = 0; index < values.size(); index += 8) values[index] = 1000;
  test_instruction_sets(scenario(
      {{kFloat32, {1, 6, kPixels}, values}, {}, {}, {}, {.num_groups = 3, .return_stats = true}}));
}

TEST(GroupNorm, AnyMeanMagnitudeAndGamma) {
  Random random(3);
  for (const double mean : {0.0, 1e4}) {
    for (const double scale : {1e-30, 1e-19, 1e-12, 1.0, 1e17, 1e30}) {
      for (const double gamma : {1e-30, 1.0, 1e30}) {
        SCOPED_TRACE(::testing::Message()
                     << "mean " << mean << " scale " << scale << " gamma " << gamma);
        for (const std::int64_t pixels : {9, 150}) {
          test_instruction_sets(
              scenario({random.normal(kFloat32, {2, 40, pixels}, mean * scale, scale),
                        random.normal(kFloat32, {40}, 0, gamma),
                        random.normal(kFloat32, {40}, 0, gamma),
                        {},
                        {.num_groups = 8, .epsilon = 0, .return_stats = true}}));
        }
      }
    }
  }
}

TEST(GroupNorm, ChannelsThatDefeatAPivot) {
  constexpr std::int64_t kPixels = 1024;
  const Values values = awkward_rows(kPixels);
  // The patterns repeat over the channels, so that there are enough to leave pixels unfolded.
  for (const std::int64_t channels :
       {std::ssize(values) / kPixels, 7 * std::ssize(values) / kPixels}) {
    test_instruction_sets(scenario({{kFloat32, {1, channels, kPixels}, values},
                                    {},
                                    {},
                                    {},
                                    {.num_groups = channels, .return_stats = true}}));
  }
}

TEST(GroupNorm, NaNAndInfinityStayInTheirGroup) {
  Values values = Random(4).normal(kFloat32, {2, 12, 50}).values();
  values[170] = NAN;
  values[1199] = INFINITY;
  test_instruction_sets(scenario({{kFloat32, {2, 12, 50}, values},
                                  {},
                                  {},
                                  {},
                                  {.num_groups = 4, .activation = Activation::kRelu}}));
}

TEST(GroupNorm, OneSampleUsesEveryThreadAndLittleScratch) {
  const SerialExecutor threads(16);
  for (const bool last : {false, true}) {
    const auto plan_of = [&](std::int64_t side) {
      Tensor x(TensorType{kFloat32, {1, 64, side, side}});
      if (last) x.strides = {64 * side * side, 1, 64 * side, 64};
      Plan plan;
      group_norm({x}, {x}, {.num_groups = 2}, {.executor = &threads, .plan_only = &plan});
      return plan;
    };
    EXPECT_EQ(plan_of(128).tasks, 16);
    // One partial for a slice of 16384 elements, or two for a slab of 65536.
    EXPECT_LE(plan_of(4096).scratch_bytes, plan_of(128).scratch_bytes + 64 * 4096 * 4096 / 1024);
  }
}

TEST(GroupNorm, Inference) {
  const TensorType x{DType::kFloat16, {kUnknown, kUnknown, 9}};
  const auto types =
      infer_group_norm({x, TensorType{kFloat32, {3, 8}}}, {.num_groups = 4, .return_stats = true});
  EXPECT_EQ(types.y.shape, (Shape{3, 8, 9}));
  EXPECT_EQ(types.mean, (TensorType{kFloat32, {3, 4}}));
  EXPECT_EQ(infer_group_norm({TensorType{kFloat32, Shape::unranked()}},
                             {.num_groups = 4, .return_stats = true})
                .variance.shape,
            (Shape{kUnknown, 4}));
  expect_error([&] { infer_group_norm({x, TensorType{kFloat32, {30}}}, {.num_groups = 4}); },
               Error::Kind::kValue,
               "group_norm: num_groups must divide the 30 channels of x, got 4");
}

}  // namespace
}  // namespace onepass::testing
