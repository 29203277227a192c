#include <algorithm>
#include <cmath>
#include <utility>

#include "support/reference.h"
#include "support/shapes.h"
#include "support/tester.h"

namespace onepass::testing {
namespace {

using DType::kBFloat16;
using DType::kFloat16;
using DType::kFloat32;

struct Gated {
  Array x;
  Array bias;
  Array up;
  Array up_bias;
  GatedActivationOptions options;
};

Values biased(const Array& x, const Array& bias) {
  Values values = x.values();
  const Values offsets = bias.broadcast(x.shape(), 0);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] += offsets[i];
  return values;
}

Scenario scenario(const Gated& call) {
  Values gate = biased(call.x, call.bias);
  Values up = call.up ? biased(call.up, call.up_bias) : Values();
  const std::int64_t width = call.x.shape()[-1] / (call.up ? 1 : 2);
  if (!call.up) {
    const Values both = std::exchange(gate, {});
    for (std::size_t i = 0; i < both.size(); ++i) {
      const bool first = i / static_cast<std::size_t>(width) % 2 == 0;
      (first == (call.options.gate == Gate::kFirst) ? gate : up).push_back(both[i]);
    }
  }
  Expected y;
  for (std::size_t i = 0; i < gate.size(); ++i) {
    y.exact.push_back(activation_reference(call.options.activation, gate[i]) * up[i]);
    y.slack.push_back(2e-6 * std::max(1.0, std::abs(gate[i])) * std::abs(up[i]));
  }
  return {
      .inputs = {call.x, call.bias, call.up, call.up_bias},
      .outputs = {{call.x.dtype(), call.x.shape().with(-1, width)}},
      .run =
          [options = call.options](const Inputs& in, const Outputs& out, const Context& context) {
            if (options.activation == Activation::kGeluTanh && options.gate == Gate::kFirst &&
                !in[2]) {
              bias_gate_gelu({in[0], in[1]}, out[0], context);
            } else {
              gated_activation({in[0], in[1], in[2], in[3]}, out[0], options, context);
            }
          },
      .check = [y](const Arrays& out) { expect_within(out[0], y.exact, y.slack, "y"); },
      .in_place = 1};
}

class EachActivation : public ::testing::TestWithParam<Activation> {
 protected:
  /// With random biases, types of biases, and a random way to give the two halves.
  Gated any_call(DType dtype, const Shape& shape) {
    const auto bias = [&](std::int64_t length) {
      return random_.below(4) == 0
                 ? Array()
                 : random_.normal(random_.chance() ? dtype : random_.pick(kFloatTypes), {length});
    };
    if (random_.chance()) {
      return {random_.normal(dtype, shape, 0, 3),
              bias(shape[-1]),
              random_.normal(dtype, shape),
              bias(shape[-1]),
              {GetParam()}};
    }
    return {random_.normal(dtype, shape.with(-1, 2 * shape[-1]), 0, 3),
            bias(2 * shape[-1]),
            {},
            {},
            {GetParam(), random_.chance() ? Gate::kFirst : Gate::kSecond}};
  }

  Random random_{1};
};

INSTANTIATE_TEST_SUITE_P(Gated, EachActivation,
                         ::testing::Values(Activation::kGeluTanh, Activation::kGelu,
                                           Activation::kSilu, Activation::kRelu,
                                           Activation::kSigmoid, Activation::kQuickGelu),
                         [](const auto& test) { return std::string(name_of(test.param)); });

TEST_P(EachActivation, EveryTailLength) {
  for (const std::int64_t width : tail_lengths()) {
    SCOPED_TRACE(width);
    for (const DType dtype : kFloatTypes)
      test_instruction_sets(scenario(any_call(dtype, {2, width})));
  }
}

TEST_P(EachActivation, EveryPlanAndLayout) {
  for (const Shape& shape : kRowShapes) {
    SCOPED_TRACE(to_string(shape));
    test_everywhere(scenario(any_call(random_.pick(kFloatTypes), shape)));
  }
}

TEST_P(EachActivation, Every16BitValue) {
  for (const DType dtype : {kFloat16, kBFloat16}) {
    const Array all = Array::all_values(dtype);
    for (const double up : {1.0, -1.9375, 1000.0}) {
      SCOPED_TRACE(::testing::Message() << name_of(dtype) << " up " << up);
      test_instruction_sets(scenario({all, {}, {dtype, all.shape(), {up}}, {}, {GetParam()}}));
      test_instruction_sets(scenario({{kFloat32, all.shape(), all.values()},
                                      {},
                                      {dtype, all.shape(), {up}},
                                      {},
                                      {GetParam()}}));
    }
  }
}

TEST_P(EachActivation, Float32Sweep) {
  Values gates;
  for (int i = -200000; i < 200000; ++i) gates.push_back(i * 1e-4);
  const Shape shape{std::ssize(gates)};
  test_instruction_sets(
      scenario({{kFloat32, shape, gates}, {}, {kFloat32, shape, {1}}, {}, {GetParam()}}));
}

}  // namespace
}  // namespace onepass::testing
