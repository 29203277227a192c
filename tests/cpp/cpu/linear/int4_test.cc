#include <algorithm>
#include <cmath>
#include <numeric>

#include "cpu/linear/experts.h"
#include "support/tester.h"

namespace onepass::testing {
namespace {

using DType::kFloat32;

/// The stored format's.
constexpr std::array<double, 16> kLevels{-127, -96, -75, -58, -44, -31, -18, -6,
                                         6,    18,  31,  44,  58,  75,  96,  127};

QuantizedLinear in_int4(const ConstTensor& weight, const ConstTensor& scale = {},
                        const ConstTensor& bias = {}) {
  return QuantizedLinear({weight, bias, scale, {}, false, WeightFormat::kInt4});
}

/// Any indices, against int8 rows of which some are all extremes.
Scenario int4_scenario(Random& random, std::int64_t rows, std::int64_t depth,
                       std::int64_t columns) {
  Values pairs;
  Values levels;
  for (std::int64_t index = 0; index < columns * depth / 2; ++index) {
    const auto pair = static_cast<std::size_t>(random.below(256));
    pairs.push_back(static_cast<double>(pair));
    levels.insert(levels.end(), {kLevels[pair % 16], kLevels[pair / 16]});
  }
  const Array weight_scale = random.normal(kFloat32, {columns}, 0, 1e-2);
  const Array scale = random.normal(kFloat32, {rows}, 0, 1e-2);
  const Array bias = random.normal(kFloat32, {columns});
  const Values biases = bias.values();
  const Values factors = weight_scale.values();
  Values y;
  Values exact;
  Values slack;
  for (const double factor : scale.values()) {
    const bool extreme = random.below(3) == 0;
    for (std::int64_t k = 0; k < depth; ++k) {
      y.push_back(static_cast<double>((extreme ? 255 * random.below(2) : random.below(256)) - 128));
    }
    for (std::int64_t column = 0; column < columns; ++column) {
      const auto own = static_cast<std::size_t>(column);
      const double product =
          factor * factors[own] *
          std::inner_product(y.end() - depth, y.end(), levels.begin() + column * depth, 0.0);
      exact.push_back(product + biases[own]);
      slack.push_back(2e-7 * std::abs(product));
    }
  }
  return {.inputs = {{DType::kUInt8, {columns, depth / 2}, pairs},
                     weight_scale,
                     bias,
                     {DType::kInt8, {rows, depth}, y},
                     scale},
          .outputs = {{kFloat32, {rows, columns}}},
          .run =
              [=](const Inputs& in, const Outputs& out, const Context& context) {
                in_int4(in[0], in[1], in[2])({in[3], in[4]}, out[0], {}, context);
              },
          .check = [=](const Arrays& out) { expect_within(out[0], exact, slack, "result"); }};
}

TEST(Int4, EveryTailLength) {
  for (const std::int64_t length : tail_lengths()) {
    SCOPED_TRACE(length);
    Random random(length);
    test_instruction_sets(int4_scenario(random, 1 + length % 9, 2 * length, 132 - length));
  }
}

TEST(Int4, AnyLayoutAndThreadCount) {
  Random random(0);
  for (const std::int64_t rows : {0, 1, 3, 53}) {
    SCOPED_TRACE(rows);
    test_everywhere(int4_scenario(random, rows, 202, 200));
  }
}

TEST(Int4, FewRowsManyRowsAndTheLevelsInInt8HaveTheSameBits) {
  Random random(1);
  const Array weight = random.normal(kFloat32, {150, 202});
  const Array x = random.normal(kFloat32, {23, 202});
  const Scenario plain{
      .inputs = {x},
      .outputs = {{kFloat32, {23, 150}}},
      .run = [&](const Inputs& in, const Outputs& out,
                 const Context& context) { in_int4(weight.view())({in[0]}, out[0], {}, context); },
      .check = {}};
  expect_rows_as_if_alone(plain);
  for_each_instruction_set([&] {
    const QuantizedLinear layer = in_int4(weight.view());
    Array levels(layer.int8_weight_types().weight);
    Array pairs(layer.int4_weight_types().weight);
    Array scale({kFloat32, {150}});
    layer.int8_weights({levels.view(), {}, scale.view()});
    layer.int4_weights({pairs.view(), {}, scale.view()});
    for (const QuantizedLinear& again : {QuantizedLinear({levels.view(), {}, scale.view()}),
                                         in_int4(pairs.view(), scale.view())}) {
      Array found(plain.outputs[0]);
      again({x.view()}, found.view());
      EXPECT_EQ(found.values(), run_plainly(plain)[0].values());
    }
  });
}

TEST(Int4, RoundingIsAsGoodAsSixteenLevelsAllow) {
  Random random(2);
  Values weights = random.normal(kFloat32, {64, 1000}).values();
  std::fill_n(weights.begin(), 2000, 0.0);
  weights[1500] = 3;
  Array found({kFloat32, {64, 1000}});
  in_int4(Array(kFloat32, {64, 1000}, weights).view()).dequantized_weight(found.view());
  Values errors = found.values();
  std::ranges::transform(errors, weights, errors.begin(), std::minus());
  EXPECT_EQ(std::count(errors.begin(), errors.begin() + 1000, 0.0), 1000);
  EXPECT_LE(
      std::inner_product(errors.begin() + 1000, errors.begin() + 2000, errors.begin() + 1000, 0.0),
      9);
  // The least for a normal distribution is 0.0095.
  EXPECT_LT(
      std::inner_product(errors.begin() + 2000, errors.end(), errors.begin() + 2000, 0.0) / 62000,
      0.0098);
}

TEST(Int4, Errors) {
  const Array scale({kFloat32, {2}});
  const Array floats({kFloat32, {2, 4}});
  expect_error([] { in_int4(Array({kFloat32, {2, 5}}).view()); }, Error::Kind::kValue,
               "an even number of inputs, got 5");
  expect_error([&] { in_int4(Array({DType::kInt8, {2, 4}}).view(), scale.view()); },
               Error::Kind::kType, "must be uint8 and float32");
  expect_error([&] { QuantizedLinear({floats.view()}).int4_weight_types(); }, Error::Kind::kValue,
               "has no int4 weights");
}

std::vector<QuantizedMlp> some_experts(Random& random, std::int64_t width) {
  std::vector<QuantizedMlp> members;
  for (const WeightFormat format :
       {WeightFormat::kInt8, WeightFormat::kInt4, WeightFormat::kInt4}) {
    const auto layer = [&](const Shape& shape) {
      const Array weight = random.normal(kFloat32, shape, 0, 0.2);
      return QuantizedLinear({.weight = weight.view(), .rotate = true, .format = format});
    };
    members.emplace_back(layer({44, width}), layer({width, 22}), Activation::kSilu, Gate::kFirst);
  }
  return members;
}

TEST(Experts, EachTokenGetsTheWeightedSumOfItsOwn) {
  Random random(3);
  constexpr std::int64_t kWidth = 38;
  const std::vector<QuantizedMlp> members = some_experts(random, kWidth);
  for (const std::int64_t tokens : {0, 1, 29}) {
    Values indices(static_cast<std::size_t>(3 * tokens));
    std::ranges::generate(indices, [&] { return random.below(4); });
    const Array x = random.normal(kFloat32, {tokens, kWidth});
    const Array weights = random.normal(DType::kBFloat16, {tokens, 3});
    const auto check = [&](const Arrays& out) {
      Values exact(static_cast<std::size_t>(tokens * kWidth));
      Values slack = exact;
      for (std::size_t choice = 0; choice < indices.size(); ++choice) {
        if (indices[choice] == 3) continue;
        Array all({kFloat32, {tokens, kWidth}});
        members[static_cast<std::size_t>(indices[choice])]({x.view()}, all.view());
        const Values results = all.values();
        const double weight = weights.values()[choice];
        for (std::size_t at = choice / 3 * kWidth; at < (choice / 3 + 1) * kWidth; ++at) {
          exact[at] += weight * results[at];
          slack[at] += 2e-7 * std::abs(weight * results[at]);
        }
      }
      expect_within(out[0], exact, slack, "result");
    };
    const Scenario routed{.inputs = {x, {DType::kInt64, {tokens, 3}, indices}, weights},
                          .outputs = {{kFloat32, {tokens, kWidth}}},
                          .run =
                              [&](const Inputs& in, const Outputs& out, const Context& context) {
                                const Experts experts(members);
                                experts({in[0], in[1], in[2]}, out[0], context);
                              },
                          .check = check};
    test_everywhere(routed);
    expect_rows_as_if_alone(routed);
  }
  const Array x({kFloat32, {1, kWidth}});
  const Array weight({kFloat32, {1, 1}});
  for (const double index : {-1, 4}) {
    Array out({kFloat32, {1, kWidth}});
    const Array indices(DType::kInt32, {1, 1}, {index});
    const Experts experts(members);
    expect_error([&] { experts({x.view(), indices.view(), weight.view()}, out.view()); },
                 Error::Kind::kValue, "there are 3 experts");
  }
}

}  // namespace
}  // namespace onepass::testing
