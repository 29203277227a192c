#include "schema/convolution.h"

#include <cmath>

#include "support/reference.h"
#include "support/tester.h"

namespace onepass::testing {
namespace {

/// [B, pixels, K], an element at a time.
Array windows_of(const Array& x, const Shape& result, const ConvolutionOptions& options) {
  const int axes = options.kernel.rank();
  const std::int64_t taps = options.kernel.elements();
  const std::int64_t pixels = result.slice(2, 2 + axes).elements();
  const Shape shape{result[0], pixels, x.shape()[1] * taps};
  const Values values = x.values();
  Values windows;
  for (std::int64_t i = 0; i < shape.elements(); ++i) {
    std::int64_t index = i / shape[2] / pixels * x.shape()[1] + i % shape[2] / taps;
    bool is_inside = true;
    for (int axis = 0; axis < axes; ++axis) {
      const bool is_last = axis == axes - 1;
      const std::int64_t pixel =
          i / shape[2] % pixels / (is_last ? 1 : result[-1]) % result[2 + axis];
      const std::int64_t tap = i % taps / (is_last ? 1 : options.kernel[-1]) % options.kernel[axis];
      const std::int64_t place =
          pixel * options.strides[axis] + tap * options.dilations[axis] - options.pads[axis];
      is_inside = is_inside && place >= 0 && place < x.shape()[2 + axis];
      index = index * x.shape()[2 + axis] + place;
    }
    windows.push_back(is_inside ? values[static_cast<std::size_t>(index)] : 0);
  }
  return {x.dtype(), shape, windows};
}

/// It has the bits of its layer on its windows, and so that layer's bound against float64.
Scenario convolving(Random& random, const Shape& shape, std::int64_t outputs,
                    ConvolutionOptions options) {
  options.activation = static_cast<Activation>(random.below(6));
  const Array weight =
      random.normal(DType::kFloat32, {outputs, shape[1] * options.kernel.elements()}, 0, 0.1);
  const Array bias = random.normal(DType::kFloat32, {outputs});
  const QuantizedLinear layer({weight.view(), bias.view(), {}, {}, true});
  const Array x = random.normal(random.pick(kFloatTypes), shape);
  const TensorType type = infer_convolution(weight.shape(), x.view(), options);
  const Array windows = windows_of(x, type.shape, options);
  return {.inputs = {x},
          .outputs = {type},
          .run = [=](const Inputs& in, const Outputs& out,
                     const Context& context) { convolve(layer, in[0], out[0], options, context); },
          .check =
              [=](const Arrays& out) {
                Array rows({type.dtype, windows.shape().with(2, outputs)});
                layer({windows.view()}, rows.view(), {.activation = options.activation});
                const Values expected = rows.values();
                const std::int64_t pixels = windows.shape()[1];
                std::int64_t i = 0;
                for (const double found : out[0].values()) {
                  const std::int64_t row = i / pixels / outputs * pixels + i % pixels;
                  ASSERT_EQ(
                      found,
                      expected[static_cast<std::size_t>(row * outputs + i / pixels % outputs)])
                      << i;
                  ++i;
                }
              }};
}

TEST(Convolution, RandomGeometries) {
  Random random(3);
  for (int trial = 0; trial < 60; ++trial) {
    const int axes = 1 + trial % 2;
    ConvolutionOptions options;
    Shape shape{1 + random.below(2), 1 + random.below(6)};
    for (int axis = 0; axis < axes; ++axis) {
      options.kernel.push_back(1 + random.below(5));
      options.strides.push_back(1 + random.below(3));
      options.dilations.push_back(1 + random.below(2));
      shape.push_back(9 + random.below(axes == 1 ? 100 : 5));
    }
    for (int end = 0; end < 2 * axes; ++end) options.pads.push_back(random.below(4));
    SCOPED_TRACE(trial);
    test_instruction_sets(convolving(random, shape, 1 + random.below(20), options));
  }
}

TEST(Convolution, InEveryLayout) {
  Random random(4);
  test_everywhere(convolving(random, {2, 70, 61}, 133, {{3}, {2}, {1}, {1, 1}}));
  test_everywhere(convolving(random, {1, 3, 12, 17}, 200, {{4, 4}, {4, 4}, {1, 1}, {0, 0, 0, 0}}));
  test_everywhere(convolving(random, {0, 3, 12}, 5, {{1}, {1}, {1}, {0, 0}}));
  test_everywhere(convolving(random, {2, 3, 0}, 5, {{2}, {1}, {1}, {3, 0}}));
}

TEST(Convolution, WindowsThatAreFarApartOrLong) {
  Random random(5);
  test_instruction_sets(convolving(random, {1, 2, 5000}, 3, {{2}, {300}, {1}, {0, 0}}));
  test_instruction_sets(convolving(random, {1, 2, 3000}, 3, {{3}, {700}, {1100}, {900, 900}}));
  test_instruction_sets(convolving(random, {1, 2, 1200}, 3, {{1100}, {20}, {1}, {0, 0}}));
}

TEST(Convolution, BadArgumentsAreNamed) {
  const auto refused = [](const Shape& x, const ConvolutionOptions& options,
                          const std::string& text) {
    expect_error([&] { infer_convolution({8, 12}, TensorType{DType::kFloat32, x}, options); },
                 Error::Kind::kValue, text);
  };
  refused({1, 5, 9}, {{3}, {1}, {1}, {0, 0}}, "x must");
  refused({1, 4, 9}, {{5}, {1}, {1}, {0, 0}}, "must divide the 12 inputs");
  refused({1, 4, 9}, {{3}, {0}, {1}, {0, 0}}, "strides must have 1 sizes from 1");
  refused({1, 4, 9}, {{3}, {1}, {1}, {0}}, "pads must have 2 sizes");
  refused({1, 4, 3}, {{3}, {1}, {2}, {1, 0}}, "as long as the kernel's 5, got 4");
}

}  // namespace
}  // namespace onepass::testing
