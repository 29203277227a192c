#include <cmath>

#include "support/reference.h"
#include "support/shapes.h"
#include "support/tester.h"

namespace onepass::testing {
namespace {

using enum DType;

/// Any of the four norms: with x2, one of those that add.
struct Norm {
  bool centered;
  Array x1;
  Array x2{};
  Array bias{};
  Array gamma{};
  Array beta{};
  double epsilon = 1e-5;
  double offset = 0;
  int axis = -1;
  DType dtype = kNone;
  bool extras = true;  ///< the sum, or the statistics
};

void run(const Norm& norm, const Inputs& in, const Outputs& out, const Context& context) {
  if (in[1] && norm.centered) {
    add_layer_norm({in[0], in[1], in[3], in[4], in[2]}, {out[0], out[1]},
                   {norm.epsilon, norm.extras, norm.offset, norm.dtype}, context);
  } else if (in[1]) {
    add_rms_norm({in[0], in[1], in[3], in[2]}, {out[0], out[1]},
                 {norm.epsilon, norm.extras, norm.offset, norm.dtype}, context);
  } else if (norm.centered) {
    layer_norm({in[0], in[3], in[4]}, {out[0], out[2], out[3]},
               {norm.epsilon, norm.axis, norm.extras, norm.offset, norm.dtype}, context);
  } else {
    rms_norm({in[0], in[3]}, out[0], {norm.epsilon, norm.axis, norm.offset, norm.dtype}, context);
  }
}

Scenario scenario(const Norm& norm) {
  const Shape& shape = norm.x1.shape();
  const int axis = (norm.axis + shape.rank()) % shape.rank();
  const TensorType y{norm.dtype == kNone ? norm.x1.dtype() : norm.dtype, shape};
  const TensorType sum = norm.x2 && norm.extras ? y : TensorType{};
  const TensorType stats = !norm.x2 && norm.centered && norm.extras
                               ? TensorType{kFloat32, shape.slice(0, axis)}
                               : TensorType{};
  const Values x = float32_sum(shape, {&norm.x1, &norm.x2, &norm.bias});
  Values gamma = norm.gamma.broadcast(shape, 1);
  for (double& value : gamma) value += norm.offset;
  const NormReference expected =
      norm_reference(x, shape.slice(axis, shape.rank()).elements(), norm.centered, norm.epsilon,
                     gamma, norm.beta.broadcast(shape, 0));
  return {.inputs = {norm.x1, norm.x2, norm.bias, norm.gamma, norm.beta},
          .outputs = {y, sum, stats, stats},
          .run = [=](const auto&... arguments) { run(norm, arguments...); },
          .check =
              [=](const Arrays& out) {
                expect_within(out[0], expected.y.exact, expected.y.slack, "y");
                if (sum) expect_within(out[1], x, {0}, "x");
                if (stats) expect_within(out[2], expected.mean.exact, expected.mean.slack, "mean");
                if (stats)
                  expect_within(out[3], expected.variance.exact, expected.variance.slack,
                                "variance");
              },
          .in_place = 2};
}

/// The usual call of each of the four: kind 0 to 3.
Norm usual(Random& random, int kind, DType dtype, DType parameters, const Shape& shape) {
  Norm norm{.centered = kind % 2 == 0, .x1 = random.normal(dtype, shape, 3)};
  if (kind >= 2) norm.x2 = random.normal(dtype, shape);
  norm.gamma = random.normal(parameters, {shape[-1]});
  if (norm.centered) norm.beta = random.normal(parameters, {shape[-1]});
  return norm;
}

class EachNorm : public ::testing::TestWithParam<std::tuple<int, DType>> {
 protected:
  const int kind_ = std::get<0>(GetParam());
  const DType dtype_ = std::get<1>(GetParam());
  Random random_{1};
};

std::string name_of_case(const ::testing::TestParamInfo<EachNorm::ParamType>& test) {
  constexpr std::array kNames{"layer_", "rms_", "add_layer_", "add_rms_"};
  return kNames.at(std::get<0>(test.param)) + std::string(name_of(std::get<1>(test.param)));
}

INSTANTIATE_TEST_SUITE_P(Norm, EachNorm,
                         ::testing::Combine(::testing::Range(0, 4),
                                            ::testing::ValuesIn(kFloatTypes)),
                         name_of_case);

TEST_P(EachNorm, EveryTailLength) {
  for (const std::int64_t width : tail_lengths()) {
    SCOPED_TRACE(width);
    test_instruction_sets(scenario(usual(random_, kind_, dtype_, dtype_, {2, width})));
    test_instruction_sets(scenario(usual(random_, kind_, dtype_, kFloat32, {2, width})));
  }
}

TEST_P(EachNorm, EveryPlanAndLayout) {
  for (const Shape& shape : kRowShapes) {
    SCOPED_TRACE(to_string(shape));
    test_everywhere(scenario(usual(random_, kind_, dtype_, dtype_, shape)));
  }
}

TEST(Norm, RandomOptions) {
  for (int seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed);
    const Shape shape{1 + random.below(3), 1 + random.below(4), 1 + random.below(150)};
    const DType dtype = random.pick(kFloatTypes);
    const bool mixed = random.below(4) == 0;
    const auto any_type = [&] { return mixed ? random.pick(kFloatTypes) : dtype; };
    const auto parameter = [&] {
      Shape sizes;
      for (auto axis = static_cast<int>(random.below(4)); axis < 3; ++axis)
        sizes.push_back(random.below(3) == 0 ? 1 : shape[axis]);
      return random.below(4) == 0 ? Array() : random.normal(any_type(), sizes);
    };
    Norm norm{.centered = random.chance(),
              .x1 = random.normal(dtype, shape),
              .gamma = parameter(),
              .offset = random.chance() ? 1.0 : 0.0,
              .dtype = any_type(),
              .extras = random.chance()};
    if (norm.centered) norm.beta = parameter();
    if (random.chance()) {
      norm.x2 = random.normal(any_type(), shape);
      norm.bias = parameter();
    } else {
      norm.axis = static_cast<int>(random.below(6)) - 3;
    }
    test_everywhere(scenario(norm));
  }
}

TEST(Norm, AnyMeanAndAnyMagnitude) {
  Random random(2);
  for (const bool centered : {true, false}) {
    for (const std::int64_t width : {5, 1000, 20000}) {
      for (const double mean : {0.0, 1e2, 1e4, 1e7}) {
        for (const double scale : {1e-30, 1e-19, 1e-12, 1.0, 1e18, 1e30}) {
          SCOPED_TRACE(::testing::Message()
                       << "width " << width << " mean " << mean << " scale " << scale);
          Norm norm{.centered = centered,
                    .x1 = random.normal(kFloat32, {2, width}, mean * scale, scale)};
          norm.epsilon = mean < 1e7 ? 0 : 1e-5;
          test_instruction_sets(scenario(norm));
        }
      }
    }
  }
}

TEST(Norm, RowsThatDefeatAPivot) {
  for (const std::int64_t width : {5000, 16384}) {
    const Values values = awkward_rows(width);
    const Array x(kFloat32, {std::ssize(values) / width, width}, values);
    for (const bool centered : {true, false}) {
      (width == 5000 ? test_everywhere
                     : test_instruction_sets)(scenario({.centered = centered, .x1 = x}));
    }
  }
}

TEST(Norm, NarrowRowsDoNotDependOnTheirNeighbours) {
  constexpr std::int64_t kRows = 301;
  Random random(5);
  for (const std::int64_t width : {1, 16, 35, 100}) {
    for (const bool centered : {true, false}) {
      const Values values = mixed_rows(random, kRows, width);
      const Scenario batch =
          scenario({.centered = centered, .x1 = {kFloat32, {kRows, width}, values}});
      test_instruction_sets(batch);
      expect_rows_as_if_alone(batch);
    }
  }
}

TEST(Norm, NarrowRowsWithAMeanAroundTheirDeviation) {
  // Such rows are first summed about zero, which will do up to a mean of one deviation.
  Random random(6);
  for (const std::int64_t width : {35, 128, 257, 512}) {
    for (const double mean : {0.9, -1.1, 30.0, 1e6}) {
      SCOPED_TRACE(::testing::Message() << "width " << width << " mean " << mean);
      test_instruction_sets(
          scenario({.centered = true, .x1 = random.normal(kFloat32, {9, width}, mean, 1)}));
    }
  }
}

TEST(Norm, RowsWithoutElementsHaveNoVariance) {
  Array y({kFloat32, {3, 0}});
  Array mean({kFloat32, {3}});
  Array variance({kFloat32, {3}});
  layer_norm({Array(y).view()}, {y.view(), mean.view(), variance.view()}, {.return_stats = true});
  for (const double value : variance.values()) EXPECT_TRUE(std::isnan(value));
}

TEST(Norm, NaNAndInfinityStayInTheirRow) {
  for (const DType dtype : kFloatTypes) {
    Values values = Random(3).normal(dtype, {5, 100}).values();
    values[150] = NAN;
    values[399] = INFINITY;
    for (const bool centered : {true, false}) {
      test_instruction_sets(
          scenario({.centered = centered, .x1 = {dtype, {5, 100}, values}, .extras = false}));
    }
  }
}

TEST(Norm, ARowDoesNotDependOnItsBatch) {
  Random random(4);
  for (int kind = 0; kind < 4; ++kind) {
    // A neighbour whose squares overflow sends the whole tile through other code.
    Norm batch = usual(random, kind, kFloat32, kFloat32, {2, 70});
    Values values = batch.x1.values();
    values[100] = 1e35;
    batch.x1 = {kFloat32, {2, 70}, values};
    expect_rows_as_if_alone(scenario(batch));
  }
  // The first row's mean is flushed to zero, but what it shifts y by is not.
  expect_rows_as_if_alone(
      scenario({.centered = true, .x1 = {kFloat32, {2, 2}, {1e-37, -9e-38, 1, 2}}}));
}

TEST(Norm, TheMeanOfALongRowWhoseRoundingErrorsAddUp) {
  constexpr std::int64_t kRows = 48;
  constexpr std::int64_t kWidth = 16384;
  // Nearly every term is the same, and as far from the pivot as it can be without moving it.
  Values values;
  for (std::int64_t row = 0; row < kRows; ++row) {
    const double head = 1 + 0.020731 * static_cast<double>(row);
    const double outlier = 1.02 * head * std::sqrt(kWidth / 2);
    for (std::int64_t i = 0; i < kWidth - 2; ++i) values.push_back(i < 64 ? head : -head / 255);
    values.insert(values.end(), {outlier, -outlier});
  }
  test_instruction_sets(scenario({.centered = true, .x1 = {kFloat32, {kRows, kWidth}, values}}));
}

/// Without statistics, and with an offset of 0, float32 has a kernel of its own.
TEST(PlainNorm, HasTheBitsOfTheGeneralKernel) {
  Random random(5);
  std::vector<std::int64_t> widths = tail_lengths();
  widths.insert(widths.end(), {256, 300, 768, 1100, 4099});
  for (const std::int64_t width : widths) {
    SCOPED_TRACE(width);
    const std::int64_t rows = width <= 24 || width % 17 == 1 ? 300 : 21;
    Norm norm =
        usual(random, static_cast<int>(random.below(3) / 2), kFloat32, kFloat32, {rows, width});
    if (random.chance()) norm.x1 = {kFloat32, {rows, width}, mixed_rows(random, rows, width)};
    norm.extras = false;
    Norm general = norm;
    general.offset = 1e-30;  // It changes no gamma.
    if (width > 126) test_everywhere(scenario(norm));
    for_each_instruction_set(
        [&] { EXPECT_TRUE(run_plainly(scenario(norm)) == run_plainly(scenario(general))); });
  }
}

}  // namespace
}  // namespace onepass::testing
