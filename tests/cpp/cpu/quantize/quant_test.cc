#include <algorithm>
#include <cmath>

#include "support/reference.h"
#include "support/shapes.h"
#include "support/tester.h"

namespace onepass::testing {
namespace {

using DType::kBFloat16;
using DType::kFloat32;
using QuantType::kHiFloat8;
using QuantType::kInt4;

constexpr std::array kQuantTypes{QuantType::kInt8, kInt4, QuantType::kFloat8E4M3FN,
                                 QuantType::kFloat8E5M2, kHiFloat8};

struct Fused {
  Array x1;
  Array x2;
  Array gamma;
  Array smooth1{};
  Array smooth2{};
  Array beta{};
  AddRmsNormDynamicQuantOptions options{};
};

Scenario scenario(const Fused& call) {
  const auto& [x1, x2, gamma, smooth1, smooth2, beta, options] = call;
  const auto types = infer_add_rms_norm_dynamic_quant(
      {x1.view(), x2.view(), gamma.view(), smooth1.view(), smooth2.view(), beta.view()}, options);
  const Shape& shape = x1.shape();
  const Values x = float32_sum(shape, {&x1, &x2});
  Values weights = gamma.broadcast(shape, 1);
  for (double& value : weights) value += options.gamma_offset;
  const Expected y =
      norm_reference(x, shape[-1], false, options.epsilon, weights, Values(x.size())).y;
  return {.inputs = {x1, x2, gamma, smooth1, smooth2, beta},
          .outputs = {types.y1, types.y2, types.y3, types.y4, types.x, types.scale1, types.scale2},
          .run =
              [chosen = options](const Inputs& in, const Outputs& out, const Context& context) {
                add_rms_norm_dynamic_quant({in[0], in[1], in[2], in[3], in[4], in[5]},
                                           {out[0], out[1], out[2], out[3], out[4], out[5], out[6]},
                                           chosen, context);
              },
          .check =
              [call, x, y](const Arrays& out) {
                const Shape& sizes = call.x1.shape();
                for (std::size_t k = 0; k < 2; ++k) {
                  if (out[k]) {
                    check_quantized(out[k], out[5 + k], call.options.dst_type, y.exact,
                                    call.beta.broadcast(sizes, 0),
                                    (k == 0 ? call.smooth1 : call.smooth2).broadcast(sizes, 1));
                  }
                  if (out[2 + k]) expect_within(out[2 + k], y.exact, y.slack, "y");
                }
                expect_within(out[4], x, {0}, "x");
              },
          .in_place = 5};
}

Scenario quantizing(const Array& x, const Array& smooth, QuantType type) {
  const auto types = infer_dynamic_quant({x.view(), smooth.view()}, {type});
  return {.inputs = {x, smooth},
          .outputs = {types.y, types.scale},
          .run =
              [=](const Inputs& in, const Outputs& out, const Context& context) {
                dynamic_quant({in[0], in[1]}, {out[0], out[1]}, {type}, context);
              },
          .check =
              [=](const Arrays& out) {
                check_quantized(out[0], out[1], type, x.values(), Array().broadcast(x.shape(), 0),
                                smooth.broadcast(x.shape(), 1));
              }};
}

/// Random bytes as quantized values, so the infinities and NaNs too.
Scenario dequantizing(Random& random, const Shape& shape, QuantType type) {
  const auto types = infer_dynamic_quant({TensorType{kFloat32, shape}}, {type});
  Array quantized(types.y);
  for (std::byte& code : quantized.bytes()) code = static_cast<std::byte>(random.below(256));
  const Array scale = random.normal(kFloat32, types.scale.shape);
  Values exact = decode_quantized(quantized, type);
  const Values scales = scale.values();
  for (std::size_t i = 0; i < exact.size(); ++i)
    exact[i] *= scales[i / static_cast<std::size_t>(shape[-1])];
  return {
      .inputs = {quantized, scale},
      .outputs = {{kFloat32, shape}},
      .run = [=](const Inputs& in, const Outputs& out,
                 const Context& context) { dequantize({in[0], in[1]}, out[0], {type}, context); },
      .check = [=](const Arrays& out) { expect_within(out[0], exact, {0}, "x"); }};
}

Fused usual(Random& random, DType dtype, const Shape& shape, QuantType type, bool everything) {
  Fused call{random.normal(dtype, shape), random.normal(dtype, shape),
             random.normal(dtype, {shape[-1]})};
  call.options.dst_type = type;
  if (everything) {
    for (Array* vector : {&call.smooth1, &call.smooth2, &call.beta})
      *vector = random.normal(dtype, {shape[-1]});
  } else {
    call.options.output_mask = {true, false, false, false};
  }
  return call;
}

class EachQuantized : public ::testing::TestWithParam<QuantType> {
 protected:
  const QuantType type_ = GetParam();
  Random random_{1};
};

INSTANTIATE_TEST_SUITE_P(Quant, EachQuantized, ::testing::ValuesIn(kQuantTypes),
                         [](const auto& test) { return std::string(name_of(test.param)); });

TEST_P(EachQuantized, EveryTailLength) {
  for (const std::int64_t width : tail_lengths()) {
    if (type_ == kInt4 && width % 2 != 0) continue;
    SCOPED_TRACE(width);
    for (const DType dtype : kFloatTypes) {
      test_instruction_sets(scenario(usual(random_, dtype, {2, width}, type_, false)));
      test_instruction_sets(scenario(usual(random_, dtype, {2, width}, type_, true)));
      test_instruction_sets(quantizing(random_.normal(dtype, {2, width}), {}, type_));
    }
    test_instruction_sets(dequantizing(random_, {2, width}, type_));
  }
}

TEST_P(EachQuantized, EveryPlanAndLayout) {
  for (const Shape& shape : kRowShapes) {
    SCOPED_TRACE(to_string(shape));
    test_everywhere(scenario(usual(random_, random_.pick(kFloatTypes), shape, type_, false)));
    test_everywhere(scenario(usual(random_, random_.pick(kFloatTypes), shape, type_, true)));
    test_everywhere(quantizing(random_.normal(random_.pick(kFloatTypes), shape),
                               random_.normal(kFloat32, {shape[-1]}), type_));
    test_everywhere(dequantizing(random_, shape, type_));
  }
}

TEST_P(EachQuantized, ZeroExtremeAndNonFiniteRows) {
  for (const std::int64_t width : {70, 20000}) {
    Values values;
    for (const double scale : {0.0, 1e-33, 1e-22, 1.0, 1e22, 1e37, 1.0, 1.0}) {
      for (const double value : random_.normal(kFloat32, {width}).values())
        values.push_back(value * scale);
    }
    values[static_cast<std::size_t>(6 * width + 3)] = NAN;
    values.back() = -HUGE_VAL;
    const Array x(kFloat32, {8, width}, values);
    test_instruction_sets(quantizing(x, {}, type_));
    for (const double gamma : {1e-20, 1.0, 1e20}) {
      for (const double epsilon : {1e-6, 1e-70}) {
        SCOPED_TRACE(::testing::Message() << "gamma " << gamma << " epsilon " << epsilon);
        test_instruction_sets(scenario({.x1 = x,
                                        .x2 = {},
                                        .gamma = random_.normal(kFloat32, {width}, 0, gamma),
                                        .options = {.epsilon = epsilon, .dst_type = type_}}));
      }
    }
  }
}

/// With Q itself in the row the multiplier is 1, so every quantized value must be the exactly
/// rounded one.
TEST_P(EachQuantized, EveryBoundaryRoundsAsSpecified) {
  Array all(TensorType{infer_dynamic_quant({TensorType{kFloat32, {2}}}, {type_}).y.dtype, {256}});
  for (std::size_t code = 0; code < 256; ++code) all.bytes()[code] = static_cast<std::byte>(code);
  Values grid = decode_quantized(all, type_);
  std::erase_if(grid, [](double value) { return !std::isfinite(value) || std::signbit(value); });
  std::ranges::sort(grid);
  grid.erase(std::unique(grid.begin(), grid.end()), grid.end());
  Values x;
  Values expected;
  for (std::size_t i = 0; i + 1 < grid.size(); ++i) {
    const auto middle = static_cast<float>((grid[i] + grid[i + 1]) / 2);
    const double tie = type_ == kHiFloat8 || i % 2 == 1 ? grid[i + 1] : grid[i];
    for (const double sign : {1, -1}) {
      for (const double value : {std::nextafter(middle, 0.0F), middle, std::nextafter(middle, 1e9F),
                                 static_cast<float>(grid[i + 1])})
        x.push_back(sign * value);
      for (const double code : {grid[i], tie, grid[i + 1], grid[i + 1]})
        expected.push_back(sign * code);
    }
  }
  for_each_instruction_set([&] {
    const Arrays out = run_plainly(quantizing({kFloat32, {std::ssize(x)}, x}, {}, type_));
    EXPECT_EQ(decode_quantized(out[0], type_), expected);
    EXPECT_EQ(out[1].values(), Values{1});
  });
}

TEST(Quant, NarrowRowsDoNotDependOnTheirNeighbours) {
  constexpr std::int64_t kRows = 301;
  Random random(5);
  for (const std::int64_t width : {2, 16, 35, 100}) {
    const Array x(kFloat32, {kRows, width}, mixed_rows(random, kRows, width));
    Fused plain = usual(random, kFloat32, x.shape(), QuantType::kInt8, false);
    Fused full = usual(random, kFloat32, x.shape(), QuantType::kInt8, true);
    plain.x1 = full.x1 = x;
    for (const Scenario& batch :
         {scenario(plain), scenario(full), quantizing(x, {}, QuantType::kInt8)}) {
      test_instruction_sets(batch);
      expect_rows_as_if_alone(batch);
    }
  }
}

TEST(Quant, RandomOptions) {
  for (int seed = 0; seed < 150; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed);
    const Shape shape{1 + random.below(5), 2 + 2 * random.below(90)};
    const DType dtype = random.pick(kFloatTypes);
    const DType parameters = random.chance() ? dtype : random.pick(kFloatTypes);
    const auto vector = [&](bool on) {
      return on ? random.normal(parameters, {shape[-1]}) : Array();
    };
    const bool first = random.chance();
    const std::array mask{first, !first || random.chance(), random.chance(), random.chance()};
    test_everywhere(scenario(
        {random.normal(dtype, shape),
         random.chance() ? random.normal(random.chance() ? dtype : parameters, shape) : Array(),
         vector(true),
         vector(mask[0] && random.chance()),
         vector(mask[1] && random.chance()),
         vector(random.chance()),
         {1e-6, random.chance() ? 1.0 : 0.0, mask,
          random.chance() ? QuantType::kInt8 : random.pick(kQuantTypes)}}));
  }
}

TEST(Quant, OutputsDoNotDependOnTheMask) {
  Random random(5);
  Fused call = usual(random, kBFloat16, {4, 300}, QuantType::kInt8, false);
  for_each_instruction_set([&] {
    call.options.output_mask = {true, false, false, false};
    const Arrays alone = run_plainly(scenario(call));
    call.options.output_mask = {true, true, true, true};
    const Arrays all = run_plainly(scenario(call));
    EXPECT_EQ(all[0].bytes(), alone[0].bytes());
    EXPECT_EQ(all[1].bytes(), alone[0].bytes());
    EXPECT_EQ(all[6].bytes(), alone[5].bytes());
  });
}

}  // namespace
}  // namespace onepass::testing
