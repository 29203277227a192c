// Every kernel and tiling, on the model, against the float64 reference.

#include <cmath>
#include <set>

#include "cases.h"

namespace onepass::testing {
namespace {

using ascend::Device;
using DType::kBFloat16;
using DType::kFloat16;
using DType::kFloat32;

const std::set kAllTilings{Strategy::kNormal, Strategy::kSingleRow, Strategy::kSliceD};

/// Seeded choices. A smaller UB brings the wide tilings down to widths that test quickly.
class Draw : public Random {
 public:
  explicit Draw(int seed) : Random(seed), seed_(seed) {}

  Device device() {
    return {.cores = pick(std::array{1, 1, 2, 3, 7, 40}),
            .ub_bytes = chance() ? Device().ub_bytes : (132 + below(40)) * 1024};
  }
  /// Short rows and many, or long rows and few.
  Shape rows() {
    if (seed_ % 4 < 2) return {1 + below(100), 1 + below(seed_ % 4 == 0 ? 70 : 400)};
    return {1 + below(3), seed_ % 4 == 2 ? 2000 + below(9000) : 14000 + below(24000)};
  }
  Array any(const Shape& shape, double mean = 0) { return normal(pick(kFloatTypes), shape, mean); }
  Array maybe(const Shape& shape) { return below(3) == 0 ? Array() : any(shape); }
  double offset() { return chance() ? 1 : 0; }

 private:
  int seed_;
};

/// Tests `count` seeded cases, and returns the tilings that they took.
std::set<Strategy> test_draws(int count, const std::function<Case(Draw&)>& make) {
  std::set<Strategy> seen;
  for (int seed = 0; seed < count; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Draw draw(seed);
    const Case drawn = make(draw);
    seen.insert(drawn.test(draw.device()));
  }
  return seen;
}

TEST(AscendKernels, QuantOverRandomCalls) {
  for (const QuantType type : {QuantType::kInt8, QuantType::kInt4}) {
    EXPECT_EQ(kAllTilings, test_draws(32, [&](Draw& draw) {
                Shape shape = draw.rows();
                if (type == QuantType::kInt4) shape = shape.with(1, (shape[1] + 1) / 2 * 2);
                const Shape vector{shape[1]};
                const bool first = draw.chance();
                const std::array mask{first, !first || draw.chance(), draw.chance(), draw.chance()};
                return quant({draw.any(shape), draw.maybe(shape), draw.any(vector),
                              mask[0] ? draw.maybe(vector) : Array(),
                              mask[1] ? draw.maybe(vector) : Array(), draw.maybe(vector)},
                             {1e-6, draw.offset(), mask, type});
              }));
  }
}

TEST(AscendKernels, LayerNormOverRandomCalls) {
  EXPECT_EQ(kAllTilings, test_draws(48, [](Draw& draw) {
              Shape shape = draw.rows();
              Shape columns{shape[1]};
              if (shape[1] % 2 == 0) {
                columns = {2, shape[1] / 2};
                shape = {shape[0], 2, shape[1] / 2};
              }
              return layer({draw.any(shape, 3), draw.maybe(columns), draw.maybe(columns)},
                           {1e-5, -columns.rank(), draw.chance(), draw.offset(),
                            draw.chance() ? DType::kNone : draw.pick(kFloatTypes)});
            }));
}

TEST(AscendKernels, GroupNormOverRandomCalls) {
  using enum Activation;
  const std::set<Strategy> seen = test_draws(40, [](Draw& draw) {
    const Shape one = draw.rows();
    const bool large = one.elements() > 10000;
    const std::int64_t groups = 1 + draw.below(large ? 2 : 4);
    const Shape shape{large ? 1 : 1 + draw.below(3), groups * one[0], one[1]};
    const auto parameter = [&] { return draw.maybe(shape.slice(draw.chance() ? 0 : 1, 2)); };
    return group({draw.any(shape, 2), parameter(), parameter(), parameter()},
                 {groups, 1e-5, draw.offset(),
                  draw.pick(std::array{kNone, kSilu, kGeluTanh, kRelu}), draw.chance()});
  });
  EXPECT_EQ(seen, (std::set{Strategy::kSingleRow, Strategy::kSliceD}));
}

TEST(AscendKernels, GateOverRandomCalls) {
  const std::set<Strategy> seen = test_draws(32, [](Draw& draw) {
    const Shape y = draw.rows();
    const Array x = draw.normal(draw.pick(kFloatTypes), {y[0], 2 * y[1]}, 0, 3);
    return gate(x, draw.maybe({2 * y[1]}));
  });
  EXPECT_EQ(seen, (std::set{Strategy::kNormal, Strategy::kSliceD}));
}

TEST(AscendKernels, EveryTailLength) {
  Random random(1);
  const Device one_core{.cores = 1};
  for (const std::int64_t width : tail_lengths()) {
    SCOPED_TRACE(width);
    const DType dtype = kFloatTypes[static_cast<std::size_t>(width % 3)];
    const Array x = random.normal(dtype, {2, width});
    const Array vector = random.normal(dtype, {width});
    quant({x, x, vector}, {}).test(one_core);
    if (width % 2 == 0) quant({x, x, vector}, {.dst_type = QuantType::kInt4}).test(one_core);
    layer({x, vector, vector}, {.return_stats = true}).test(one_core);
    group({random.normal(dtype, {1, 4, width})}, {.num_groups = 2}).test(one_core);
    gate(random.normal(dtype, {2, 2 * width}), {}).test(one_core);
  }
}

TEST(AscendKernels, GateOverEverySixteenBitValue) {
  for (const DType dtype : {kFloat16, kBFloat16}) {
    Values pairs = Array::all_values(dtype).values();
    pairs.resize(2 * pairs.size(), 0.75);
    gate({dtype, {1, std::ssize(pairs)}, pairs}, {}).test();
  }
}

/// Takes float32 rows through the three norms on two cores. Returns LayerNorm's tiling.
Strategy test_norms(const Values& values, std::int64_t width, double epsilon, bool stats = true) {
  const Device device{.cores = 2, .ub_bytes = 112 * 1024L};
  const std::int64_t rows = std::ssize(values) / width;
  const Array x(kFloat32, {rows, width}, values);
  quant({x, {}, Random(2).normal(kFloat32, {width})}, {.epsilon = epsilon}).test(device);
  group({Array(kFloat32, {rows, 5, width / 5}, values)},
        {.num_groups = 1, .epsilon = epsilon, .return_stats = stats})
      .test(device);
  return layer({x}, {.epsilon = epsilon, .return_stats = stats}).test(device);
}

class AscendRange : public ::testing::TestWithParam<std::pair<std::int64_t, Strategy>> {
 protected:
  void add_row(double mean, double deviation) {
    const Values row = random_.normal(kFloat32, {width_}, mean, deviation).values();
    values_.insert(values_.end(), row.begin(), row.end());
  }

  const std::int64_t width_ = GetParam().first;
  const Strategy tiling_ = GetParam().second;
  Random random_{3};
  Values values_;
};

INSTANTIATE_TEST_SUITE_P(Each, AscendRange,
                         ::testing::Values(std::pair{1000, Strategy::kNormal},
                                           std::pair{5000, Strategy::kSingleRow},
                                           std::pair{18500, Strategy::kSliceD}),
                         [](const auto& test) { return std::string(name_of(test.param.second)); });

TEST_P(AscendRange, AnyMeanAndAnyMagnitude) {
  for (const double mean : {0.0, 1e4, 1e7}) {
    for (const double scale : {1e-30, 1e-19, 1.0, 1e18, 1e30}) add_row(mean * scale, scale);
  }
  EXPECT_EQ(test_norms(values_, width_, 0), tiling_);
}

TEST_P(AscendRange, RowsThatDefeatAPivot) {
  EXPECT_EQ(test_norms(awkward_rows(width_), width_, 1e-5), tiling_);
}

TEST_P(AscendRange, ZerosAndNonFiniteRowsKeepToThemselves) {
  for (const double deviation : {1.0, 1.0, 1.0, 1e-33, 1.0}) add_row(0, deviation);
  values_[3] = NAN;
  values_[static_cast<std::size_t>(3 * width_ - 1)] = -HUGE_VAL;
  std::fill_n(values_.end() - width_, width_, 0.0);
  for (const double epsilon : {1e-6, 1e-70}) {
    EXPECT_EQ(test_norms(values_, width_, epsilon, false), tiling_);
  }
}

/// Each channel is a block, and adds the same amount to the sum, so rounding errors would pile up.
TEST(AscendKernels, ThousandsOfBlocksMergeWithinTheBounds) {
  for (const std::int64_t pixels : {1, 2}) {
    group({Array(kFloat32, {1, 20000, pixels}, {1.1, -1.3})},
          {.num_groups = 1, .return_stats = true})
        .test();
  }
}

TEST(AscendKernels, QuantizedValuesRoundTiesToEven) {
  // Every x is the row's root mean square, so y is gamma, and the multiplier 1.
  const Array gamma(kFloat32, {6}, {127, 0.5, 1.5, -2.5, 125.5, 0.50001});
  const Call call = quant_call({Array(kFloat32, {6}, {64}), {}, gamma}, {.epsilon = 0});
  EXPECT_EQ(run_on_model(call)[0].values(), (Values{127, 0, 2, -2, 126, 1}));
}

TEST(AscendKernels, NoScaleIsBelowTheMinimum) {
  const Array x(kFloat32, {2, 2}, {0, 0, 1, 1});
  const Call call = quant_call({x, {}, Array(kFloat32, {2}, {1, -3})}, {.min_scale = 0.5});
  const Arrays out = run_on_model(call);
  EXPECT_EQ(out[0].values(), (Values{0, 0, 2, -6}));
  EXPECT_EQ(out[5].values(), (Values{0.5, 0.5}));
}

}  // namespace
}  // namespace onepass::testing
