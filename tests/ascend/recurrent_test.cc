// DynamicRNNV2 on the model, against float64 and the CPU back end.

#include <array>
#include <cmath>

#include "calls.h"
#include "global_memory.h"
#include "launch.h"
#include "on_model.h"
#include "support/recurrent_reference.h"
#include "support/tester.h"

namespace onepass::testing {
namespace {

using ascend::Device;
using DType::kFloat16;
using DType::kFloat32;
using DType::kInt32;

struct Sizes {
  std::int64_t steps, batch, inputs, units;
};

/// x and the two matrices.
Arrays layer(Random& random, DType dtype, const Sizes& sizes) {
  const auto [steps, batch, inputs, units] = sizes;
  const auto matrix = [&, columns = 4 * units](std::int64_t rows) {
    return random.normal(dtype, {rows, columns}, 0, 1 / std::sqrt(static_cast<double>(rows)));
  };
  return {random.normal(dtype, {steps, batch, inputs}), matrix(inputs), matrix(units)};
}

Array transposed(const Array& matrix) {
  const std::int64_t rows = matrix.shape()[0];
  const std::int64_t columns = matrix.shape()[1];
  const Values values = matrix.values();
  Values result;
  for (std::int64_t i = 0; i < rows * columns; ++i) {
    result.push_back(values[static_cast<std::size_t>(i % rows * columns + i / rows)]);
  }
  return {matrix.dtype(), {1, columns, rows}, result};
}

void check(const Arrays& inputs, const DynamicRnnV2Options& options, const Device& device = {}) {
  const Call call = rnn_call(inputs, options);
  const Arrays& in = call.inputs;
  const RecurrentValues expected =
      recurrent_reference({.gate_order = options.gate_order == "ijfo" ? "igfo" : "ifgo",
                           .direction = options.direction,
                           .forget_bias = options.forget_bias,
                           .quantize = options.quantize.has_value(),
                           .weight_ih = transposed(in[1]),
                           .weight_hh = transposed(in[2]),
                           .bias_ih = in[3],
                           .x = in[0],
                           .lengths = in[4],
                           .h0 = in[5],
                           .c0 = in[6]});
  const Arrays out = run_on_model(call, device);
  const Arrays cpu = run_on_cpu(call);
  // In int8, a value near the boundary between two levels may take either.
  const double slack = options.quantize ? 2e-2 : 1e-5;
  for (std::size_t i = 0; i < out.size(); ++i) {
    if (!out[i]) continue;
    SCOPED_TRACE("output " + std::to_string(i));
    const std::array states{&expected.y, &expected.h, &expected.c};
    expect_within(out[i], i < 3 ? *states.at(i) : expected.gates.at(i - 3), {slack}, "float64");
    expect_within(out[i], cpu[i].values(), {2 * slack}, "the CPU");
  }
}

TEST(AscendRnn, RandomCalls) {
  for (int seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed);
    const Sizes sizes{1 + random.below(5), 1 + random.below(seed % 4 == 0 ? 40 : 6),
                      1 + random.below(seed % 5 == 0 ? 300 : 40), 1 + random.below(45)};
    Arrays inputs = layer(random, random.pick(kFloatTypes), sizes);
    const auto maybe = [&](const Shape& shape) {
      return random.chance() ? random.normal(random.pick(kFloatTypes), shape) : Array();
    };
    Values lengths(static_cast<std::size_t>(sizes.batch));
    for (double& length : lengths) length = static_cast<double>(random.below(sizes.steps + 1));
    inputs.push_back(maybe({4 * sizes.units}));
    inputs.push_back(seed % 3 == 0
                         ? Array()
                         : Array(random.chance() ? kInt32 : DType::kInt64, {sizes.batch}, lengths));
    for (int state = 0; state < 2; ++state) inputs.push_back(maybe({1, sizes.batch, sizes.units}));
    check(inputs,
          {random.chance() ? "ijfo" : "ifco", random.chance() ? 1.0 : 0.0,
           direction_named(random.chance() ? "UNIDIRECTIONAL" : "REDIRECTIONAL"),
           seed % 2 == 0 ? std::optional(QuantType::kInt8) : std::nullopt, random.chance()},
          {.cores = random.pick(std::array{2, 2, 5, 40})});
  }
}

TEST(AscendRnn, SeveralSlicesOfUnitsAndTilesOfDepth) {
  Random random(1);
  const Arrays inputs = layer(random, kFloat16, {2, 2, 530, 515});
  check(inputs, {});
  check(inputs, {.quantize = QuantType::kInt8});
}

TEST(AscendRnn, AHundredStepsStayWithinTheBound) {
  Random random(2);
  for (const DType dtype : kFloatTypes) check(layer(random, dtype, {100, 2, 24, 20}), {});
}

/// Every row of x and h, and every column of weights, is 255 levels exactly, so int8 loses nothing.
TEST(AscendRnn, Int8ProductsAreExact) {
  Random random(3);
  const auto levels = [&](const Shape& shape, double step, bool by_column) {
    Values values;
    for (std::int64_t i = 0; i < shape.elements(); ++i) {
      const bool first = by_column ? i < shape[-1] : i % shape[-1] == 0;
      values.push_back(step * static_cast<double>(first ? 127 : random.below(255) - 127));
    }
    return Array(kFloat32, shape, values);
  };
  const Arrays inputs{levels({1, 3, 70}, 0x1p-6, false),
                      levels({70, 132}, 0x1p-9, true),
                      levels({33, 132}, 0x1p-8, true),
                      {},
                      {},
                      levels({1, 3, 33}, 0x1p-7, false)};
  expect_within(run_on_model(rnn_call(inputs, {.quantize = QuantType::kInt8}))[0],
                run_on_cpu(rnn_call(inputs, {}))[0].values(), {1e-6}, "y");
}

TEST(AscendRnn, WeightsStayInL1WhereTheyFit) {
  Random random(4);
  constexpr int kSteps = 3;
  const Call call = rnn_call(layer(random, kFloat32, {kSteps, 2, 100, 60}), {});
  const Arrays expected = run_on_model(call);
  for (const auto& [kibibytes, input_reads, hidden_reads] :
       {std::array{512, 1, 1}, {150, kSteps, 1}, {100, kSteps, kSteps}}) {
    Staged staged(call, {.l1_bytes = kibibytes * 1024L});
    EXPECT_TRUE(run_on_model(staged) == expected);
    EXPECT_EQ(model::traffic_of(staged.inputs[0].data).most_reads, 1);
    EXPECT_EQ(model::traffic_of(staged.inputs[1].data).most_reads, input_reads);
    EXPECT_EQ(model::traffic_of(staged.inputs[2].data).most_reads, hidden_reads);
  }
}

TEST(AscendRnn, EndsWithTheLongestSequenceAndOverlapsTheNextInput) {
  Random random(5);
  Arrays inputs = layer(random, kFloat32, {50, 2, 8, 8});
  inputs.insert(inputs.end(), {{}, Array(kInt32, {2}, {3, 7})});
  check(inputs, {});
  EXPECT_EQ(model::last_counts().products, 2 * 7);
  EXPECT_EQ(model::last_counts().overlapped_products, 7 - 1);
}

TEST(AscendRnn, BitsDoNotDependOnTheCores) {
  Random random(6);
  const Arrays inputs = layer(random, kFloat16, {3, 35, 20, 19});
  for (const auto quantize : {std::optional<QuantType>(), std::optional(QuantType::kInt8)}) {
    const Call call = rnn_call(inputs, {.quantize = quantize});
    EXPECT_TRUE(run_on_model(call, {.cores = 2}) == run_on_model(call));
  }
}

TEST(AscendRnn, NoStepsLeaveTheStatesAndNoSequencesStartNoKernel) {
  Random random(7);
  Arrays inputs = layer(random, kFloat32, {0, 3, 4, 5});
  inputs.insert(inputs.end(), {{}, {}, random.normal(kFloat32, {1, 3, 5})});
  EXPECT_TRUE(run_on_model(rnn_call(inputs, {}))[1] == inputs[5]);
  EXPECT_EQ(plan_on(rnn_call(layer(random, kFloat32, {3, 0, 4, 5}), {}), {}).tasks, 0);
}

TEST(AscendRnn, ABadLengthMakesItsOwnSequenceNaN) {
  Random random(8);
  Arrays inputs = layer(random, kFloat32, {1, 3, 4, 1});
  inputs.insert(inputs.end(), {{}, Array(kInt32, {3}, {-1, 1, 2})});
  const Arrays out = run_on_model(rnn_call(inputs, {}));
  for (std::size_t i = 0; i < 3; ++i) {
    const Values values = out[i].values();
    EXPECT_TRUE(std::isnan(values[0]) && std::isfinite(values[1]) && std::isnan(values[2]));
  }
}

TEST(AscendRnn, RefusesWhatTheKernelLacks) {
  const auto refuses = [](const Sizes& sizes, DType weights, DType lengths, const Device& device,
                          Error::Kind kind, const std::string& text) {
    const DynamicRnnV2Inputs in{TensorType{kFloat32, {sizes.steps, sizes.batch, sizes.inputs}},
                                TensorType{weights, {sizes.inputs, 4 * sizes.units}},
                                TensorType{weights, {sizes.units, 4 * sizes.units}},
                                {},
                                TensorType{lengths, {sizes.batch}}};
    const auto types = infer_dynamic_rnn_v2(in);
    Plan plan;
    Device planning = device;
    planning.plan_only = &plan;
    expect_error(
        [&] {
          ascend::dynamic_rnn_v2(in, {types.y, types.output_h, types.output_c}, {}, planning);
        },
        kind, text);
  };
  using enum Error::Kind;
  refuses({1, 1, 4, 4}, kFloat16, kInt32, {}, kType, "weight_input must have x's type float32");
  refuses({1, 1, 4, 4}, kFloat32, DType::kInt16, {}, kType, "seq_length must be int32 or int64");
  refuses({1, 1, 4, 4}, kFloat32, kInt32, {.cores = 1}, kValue, "cores must be at least 2");
  refuses({1, 1, 4, 8192}, kFloat32, kInt32, {}, kValue, "must fit UB, got H = 8192");
  refuses({1, 1, 3585, 64}, kFloat32, kInt32, {}, kValue, "must fit L1");
  refuses({1, 1, 70000, 4}, kFloat32, kInt32, {}, kValue, "I must be at most 65535");
}

}  // namespace
}  // namespace onepass::testing
