#include <cmath>
#include <numeric>

#include "support/tester.h"

namespace onepass::testing {
namespace {

using DType::kFloat32;

/// Any quantized values, -128 too. A third of the rows are all extremes, where 16-bit sums would
/// saturate.
Values any_quantized(Random& random, std::int64_t rows, std::int64_t depth, std::int64_t least) {
  Values quantized;
  for (std::int64_t row = 0; row < rows; ++row) {
    const bool extreme = random.below(3) == 0;
    quantized.push_back(127);
    for (std::int64_t k = 1; k < depth; ++k) {
      quantized.push_back(static_cast<double>(extreme ? (random.below(3) == 0 ? least : 127)
                                                      : least + random.below(128 - least)));
    }
  }
  return quantized;
}

/// The weights are integers times a power of two, so packing loses nothing.
Scenario scenario(Random& random, Shape rows, std::int64_t depth, std::int64_t columns) {
  const Values quantized = any_quantized(random, rows.elements(), depth, -128);
  Values weights = any_quantized(random, columns, depth, -127);
  for (std::size_t i = 0; i < weights.size(); ++i) {
    weights[i] = std::ldexp(weights[i], -static_cast<int>(i / static_cast<std::size_t>(depth) % 5));
  }
  const Array scale = random.normal(kFloat32, rows, 0, 1e-4);
  const Array bias = random.chance() ? random.normal(random.pick(kFloatTypes), {columns}) : Array();
  const Values biases = bias.broadcast({columns}, 0);
  Values exact;
  Values slack;
  auto row = quantized.begin();
  for (const double factor : scale.values()) {
    for (std::int64_t column = 0; column < columns; ++column) {
      const double product =
          factor * std::inner_product(row, row + depth, weights.begin() + column * depth, 0.0);
      exact.push_back(product + biases[static_cast<std::size_t>(column)]);
      slack.push_back(2e-7 * std::abs(product));
    }
    row += depth;
  }
  const DType dtype = random.pick(kFloatTypes);
  rows.push_back(depth);
  return {.inputs = {{random.pick(kFloatTypes), {columns, depth}, weights},
                     bias,
                     {DType::kInt8, rows, quantized},
                     scale},
          .outputs = {{dtype, rows.with(-1, columns)}},
          .run =
              [=](const Inputs& in, const Outputs& out, const Context& context) {
                QuantizedLinear({in[0], in[1]})({in[2], in[3]}, out[0], {dtype}, context);
              },
          .check = [=](const Arrays& out) { expect_within(out[0], exact, slack, "result"); }};
}

TEST(QuantizedLinear, EveryTailLength) {
  for (const std::int64_t length : tail_lengths()) {
    SCOPED_TRACE(length);
    Random random(length);
    test_instruction_sets(scenario(random, {1 + length % 14}, length, 132 - length));
  }
}

TEST(QuantizedLinear, AnyRankLayoutAndThreadCount) {
  Random random(0);
  for (const Shape& rows : {Shape{}, Shape{0}, Shape{2, 3, 2}, Shape{131}}) {
    SCOPED_TRACE(to_string(rows));
    test_everywhere(scenario(random, rows, 203, 300));
  }
}

TEST(QuantizedLinear, TheLongestRowsDoNotOverflow) {
  constexpr std::int64_t kDepth = 1 << 17;
  const Array weight(kFloat32, {1, kDepth}, Values(kDepth, 127));
  const Array scale(kFloat32, {}, {1});
  for_each_instruction_set([&] {
    for (const double code : {-128, 127}) {
      Array result({kFloat32, {1}});
      const Array quantized(DType::kInt8, {kDepth}, Values(kDepth, code));
      QuantizedLinear({weight.view()})({quantized.view(), scale.view()}, result.view());
      EXPECT_EQ(result.values()[0], code * 127 * kDepth);
    }
  });
  expect_error([] { QuantizedLinear({TensorType{kFloat32, {1, kDepth + 1}}}); },
               Error::Kind::kValue, "at most 131072 inputs");
}

}  // namespace
}  // namespace onepass::testing
