#include <algorithm>
#include <chrono>
#include <cmath>
#include <thread>

#include "support/recurrent_reference.h"
#include "support/tester.h"

namespace onepass::testing {
namespace {

using DType::kFloat32;
using enum Direction;

struct Sizes {
  std::int64_t steps, batch, inputs, units;
};

enum Input : std::uint8_t { kIh, kHh, kBiasIh, kBiasHh, kHr, kX, kLengths, kH0, kC0 };

std::optional<QuantType> quantization(const Recurrent& call) {
  return call.quantize ? std::optional(QuantType::kInt8) : std::nullopt;
}

RecurrentLayer pack(const Recurrent& call, const Inputs& in) {
  if (call.is_lstm()) {
    return Lstm({in[kIh], in[kHh], in[kBiasIh], in[kHr]},
                {call.direction, call.gate_order, call.forget_bias, quantization(call)});
  }
  return Gru({in[kIh], in[kHh], in[kBiasIh], in[kBiasHh]},
             {call.direction, call.gate_order, call.linear_before_reset, quantization(call)});
}

/// The outputs are h, c and y. In int8 a code that rounds the other way moves the results, so only
/// a layer's first product can be held to the float bound.
Scenario scenario(const Recurrent& call) {
  const Arrays inputs{call.weight_ih, call.weight_hh, call.bias_ih, call.bias_hh, call.weight_hr,
                      call.x,         call.lengths,   call.h0,      call.c0};
  Inputs views;
  for (const Array& input : inputs) views.push_back(input.view());
  const auto types = pack(call, views).infer({views[kX]});
  return {.inputs = inputs,
          .outputs = {types.h, types.c, types.y},
          .run =
              [=](const Inputs& in, const Outputs& out, const Context& context) {
                pack(call, in)({in[kX], in[kLengths], in[kH0], in[kC0]}, {out[2], out[0], out[1]},
                               {}, context);
              },
          .check =
              [=, expected = recurrent_reference(call)](const Arrays& out) {
                const Values slack{call.quantize ? 2e-2 : 1e-5};
                expect_within(out[0], expected.h, slack, "h");
                if (call.is_lstm()) expect_within(out[1], expected.c, slack, "c");
                expect_within(out[2], expected.y, slack, "y");
              },
          .in_place = call.is_lstm() ? 2U : 1U};
}

/// Weights with the spread of PyTorch's initialization.
Recurrent plain_call(Random& random, const std::string& order, Sizes sizes,
                     Direction direction = kForward, DType type = kFloat32,
                     std::int64_t projection = 0) {
  const std::int64_t directions = direction == kBidirectional ? 2 : 1;
  const std::int64_t rows = std::ssize(order) * sizes.units;
  const std::int64_t outputs = projection > 0 ? projection : sizes.units;
  const auto weights = [&](const Shape& shape) {
    return random.normal(type, shape, 0, 1 / std::sqrt(3.0 * static_cast<double>(sizes.units)));
  };
  Recurrent call{.gate_order = order, .direction = direction};
  call.weight_ih = weights({directions, rows, sizes.inputs});
  call.weight_hh = weights({directions, rows, outputs});
  call.bias_ih = weights({directions, rows});
  if (!call.is_lstm()) call.bias_hh = weights({directions, rows});
  if (projection > 0) call.weight_hr = weights({directions, projection, sizes.units});
  call.x = random.normal(kFloat32, {sizes.steps, sizes.batch, sizes.inputs});
  call.h0 = random.normal(kFloat32, {directions, sizes.batch, outputs}, 0, 0.3);
  if (call.is_lstm()) call.c0 = random.normal(kFloat32, {directions, sizes.batch, sizes.units});
  return call;
}

Array random_lengths(Random& random, Sizes sizes) {
  Values lengths(static_cast<std::size_t>(sizes.batch));
  for (double& length : lengths) length = static_cast<double>(random.below(sizes.steps + 1));
  return {
      random.pick(std::array{DType::kInt32, DType::kInt64, DType::kUInt8}), {sizes.batch}, lengths};
}

Recurrent any_call(Random& random, Sizes sizes) {
  const std::string order = random.pick(std::array{"ifgo", "iofg", "gfoi", "rzn", "zrn", "nzr"});
  const std::int64_t projection = order.size() == 4 && random.chance() ? 1 + random.below(90) : 0;
  Recurrent call =
      plain_call(random, order, sizes, random.pick(std::array{kForward, kReverse, kBidirectional}),
                 random.pick(kFloatTypes), projection);
  call.forget_bias = static_cast<double>(random.below(2));
  call.linear_before_reset = random.chance();
  call.quantize = random.below(3) == 0;
  for (Array* array : {&call.bias_ih, &call.bias_hh, &call.h0, &call.c0}) {
    if (*array && random.chance())
      *array = {random.pick(kFloatTypes), array->shape(), array->values()};
    if (random.below(4) == 0) *array = {};
  }
  call.x = {random.pick(kFloatTypes), call.x.shape(), call.x.values()};
  if (random.chance()) call.lengths = random_lengths(random, sizes);
  return call;
}

Plan plan_of(const Recurrent& call, int threads) {
  Scenario whole = scenario(call);
  const SerialExecutor executor(threads);
  Inputs inputs;
  for (const Array& input : whole.inputs) inputs.push_back(input.view());
  Plan plan;
  whole.run(inputs, {whole.outputs.begin(), whole.outputs.end()},
            {.executor = &executor, .plan_only = &plan});
  return plan;
}

TEST(Recurrent, EveryTailLength) {
  for (const std::int64_t length : tail_lengths()) {
    SCOPED_TRACE(length);
    Random random(length);
    test_instruction_sets(scenario(any_call(random, {2, 1 + length % 14, 132 - length, length})));
  }
}

TEST(Recurrent, RandomShapesAndOptions) {
  for (std::int64_t seed = 0; seed < 30; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed);
    test_everywhere(scenario(any_call(random, {3 + random.below(5), 1 + random.below(8),
                                               1 + random.below(40), 1 + random.below(80)})));
  }
}

TEST(Recurrent, SlicesOfEveryKindOfStep) {
  Random random(1);
  for (int kind = 0; kind < 8; ++kind) {
    SCOPED_TRACE(kind);
    Recurrent call = plain_call(random, kind % 4 < 2 ? "ifgo" : "rzn", {7, 1, 9, 442}, kReverse,
                                DType::kFloat16, kind % 4 == 1 ? 370 : 0);
    call.linear_before_reset = kind % 4 == 2;
    call.quantize = kind >= 4;
    EXPECT_EQ(plan_of(call, 5).strategy, Strategy::kSliceH);
    test_everywhere(scenario(call));
  }
}

TEST(Recurrent, SeveralGroupsAndBlocksOfSteps) {
  for (const Sizes sizes : {Sizes{9, 150, 5, 20}, {255, 2, 3, 17}, {4, 40, 300, 70}}) {
    Random random(sizes.batch);
    Recurrent call = plain_call(random, "ifgo", sizes, kBidirectional);
    call.lengths = random_lengths(random, sizes);
    test_everywhere(scenario(call));
  }
}

TEST(Recurrent, NoStepsOrNoSequences) {
  Random random(0);
  test_instruction_sets(scenario(plain_call(random, "ifgo", {0, 3, 5, 7}, kBidirectional)));
  test_instruction_sets(scenario(plain_call(random, "rzn", {3, 0, 5, 7})));
}

TEST(Recurrent, TheBoundHoldsOverAHundredStepsOfWideInput) {
  for (const std::int64_t units : {1, 3, 16, 63, 64, 130}) {
    for (const char* order : {"ifgo", "rzn"}) {
      SCOPED_TRACE(order + std::to_string(units));
      Random random(units);
      test_instruction_sets(scenario(plain_call(random, order, {100, 1, 1024, units})));
    }
  }
}

TEST(Recurrent, AnInt8StepIsTheProductOfTheRoundedOperands) {
  for (const char* order : {"ifgo", "rzn"}) {
    Random random(7);
    Recurrent call = plain_call(random, order, {1, 7, 37, 21}, kBidirectional);
    call.quantize = true;
    for_each_instruction_set([&] {
      expect_within(run_plainly(scenario(call))[2], recurrent_reference(call).y, {1e-5}, "y");
    });
  }
}

TEST(Recurrent, ScratchDoesNotGrowWithTheSteps) {
  Random random(0);
  const auto scratch = [&](std::int64_t steps) {
    return plan_of(plain_call(random, "ifgo", {steps, 2, 4, 8}), 1).scratch_bytes;
  };
  EXPECT_EQ(scratch(100), scratch(1000));
}

/// Real threads, of which all but the first start late.
class StaggeredExecutor final : public Executor {
 public:
  int concurrency() const override { return 4; }
  void run(int count, Task task, void* state) const override {
    std::vector<std::jthread> threads;
    threads.reserve(static_cast<std::size_t>(count));
    for (int index = 0; index < count; ++index) {
      threads.emplace_back([=] {
        std::this_thread::sleep_for(std::chrono::microseconds(300 * index));
        task(state, index);
      });
    }
  }
};

TEST(Recurrent, MoreThreadsThanCoresGiveTheSameBits) {
  Random random(3);
  Recurrent call = plain_call(random, "ifgo", {200, 1, 8, 256}, kForward, kFloat32, 200);
  Scenario whole = scenario(call);
  const Arrays expected = run_plainly(whole);
  const StaggeredExecutor executor;
  whole.run = [&, run = whole.run](const Inputs& in, const Outputs& out, const Context& /*given*/) {
    run(in, out, {.executor = &executor});
  };
  for (int round = 0; round < 20; ++round) EXPECT_TRUE(run_plainly(whole) == expected) << round;
}

Array transposed(const Array& weights) {
  const Values values = weights.values();
  const auto rows = static_cast<std::size_t>(weights.shape()[1]);
  Values result(values.size());
  for (std::size_t i = 0; i < values.size(); ++i) {
    result[i] = values[i % rows * (values.size() / rows) + i / rows];
  }
  return {weights.dtype(), {weights.shape()[2], weights.shape()[1]}, result};
}

TEST(DynamicRnnV2, IsTheLstmWithItsGates) {
  for (std::int64_t seed = 0; seed < 6; ++seed) {
    Random random(seed);
    const Sizes sizes{4, 1 + seed, 11, 3 + 27 * seed};
    const DynamicRnnV2Options options{
        seed % 2 == 0 ? "ijfo" : "ifco", 0.5, seed % 3 == 0 ? kReverse : kForward, {}, true};
    Recurrent call = plain_call(random, seed % 2 == 0 ? "igfo" : "ifgo", sizes, options.direction,
                                random.pick(kFloatTypes));
    call.forget_bias = options.forget_bias;
    call.lengths = random_lengths(random, sizes);
    const Array bias(kFloat32, {4 * sizes.units}, call.bias_ih.values());
    const TensorType y{kFloat32, {sizes.steps, sizes.batch, sizes.units}};
    const RecurrentValues expected = recurrent_reference(call);
    test_everywhere(
        {.inputs = {call.x, transposed(call.weight_ih), transposed(call.weight_hh), bias,
                    call.lengths, call.h0, call.c0},
         .outputs = {call.h0.type(), call.c0.type(), y, y, y, y, y, y},
         .run =
             [&](const Inputs& in, const Outputs& out, const Context& context) {
               dynamic_rnn_v2({in[0], in[1], in[2], in[3], in[4], in[5], in[6]},
                              {out[2], out[0], out[1], out[3], out[4], out[5], out[6], out[7]},
                              options, context);
             },
         .check =
             [&](const Arrays& out) {
               expect_within(out[0], expected.h, {1e-5}, "h");
               expect_within(out[1], expected.c, {1e-5}, "c");
               expect_within(out[2], expected.y, {1e-5}, "y");
               for (std::size_t k = 0; k < 5; ++k) {
                 expect_within(out[3 + k], expected.gates[k], {1e-5}, "gate " + std::to_string(k));
               }
             },
         .in_place = 2});
  }
}

TEST(Recurrent, AStateMayNotOverwriteX) {
  Random random(0);
  Recurrent call = plain_call(random, "rzn", {1, 2, 4, 4});
  const Gru gru({call.weight_ih.view(), call.weight_hh.view()});
  Array y(call.x.type());
  expect_error([&] { gru({call.x.view()}, {y.view(), call.x.view()}); }, Error::Kind::kValue,
               "GRU: output h overlaps x");
}

TEST(Recurrent, InferenceCompletesUnknownSizes) {
  const auto floats = [](const Shape& shape) { return TensorType{kFloat32, shape}; };
  const auto types = infer_lstm(
      {floats(Shape::unranked()), floats({2, 32, kUnknown})}, {kBidirectional},
      {.x = TensorType{DType::kFloat16, Shape::unranked()}, .c0 = floats({kUnknown, 5, kUnknown})},
      {.batch_first = true});
  EXPECT_EQ(types.y, (TensorType{DType::kFloat16, {5, kUnknown, 16}}));
  EXPECT_EQ(types.h, floats({2, 5, 8}));
  EXPECT_FALSE(infer_gru({floats({6, 3}), floats({6, 2})}, {}, {floats({1, 1, 3})}).c);
}

TEST(Recurrent, ALayerBuiltFromItsInt8WeightsGivesTheSameBits) {
  Random random(0);
  for (const auto& [order, projection] : {std::pair{"iofg", 0}, {"ifgo", 19}, {"zrn", 0}}) {
    SCOPED_TRACE(order);
    Recurrent call =
        plain_call(random, order, {3, 2, 13, 70}, kBidirectional, kFloat32, projection);
    call.forget_bias = 1;
    const Inputs floats{call.weight_ih.view(), call.weight_hh.view(), call.bias_ih.view(),
                        call.bias_hh.view(), call.weight_hr.view()};
    expect_error([&] { pack(call, floats).int8_weight_types(); }, Error::Kind::kValue, "in float");
    call.quantize = true;
    const RecurrentLayer layer = pack(call, floats);
    const auto t = layer.int8_weight_types();
    Arrays w;
    for (const TensorType& type : {t.weight_ih, t.weight_hh, t.weight_hr, t.weight_ih_scale,
                                   t.weight_hh_scale, t.weight_hr_scale, t.bias_ih, t.bias_hh}) {
      w.emplace_back(type);
    }
    layer.int8_weights({w[0].view(), w[1].view(), w[2].view(), w[3].view(), w[4].view(),
                        w[5].view(), w[6].view(), w[7].view()});
    Array quantized(t.weight_ih);
    Array scales(t.weight_ih_scale);
    dynamic_quant({call.weight_ih.view()}, {quantized.view(), scales.view()});
    EXPECT_TRUE(w[0] == quantized && w[3] == scales);

    Scenario rebuilt = scenario(call);
    const Arrays expected = run_plainly(rebuilt);
    rebuilt.run = [&](const Inputs& in, const Outputs& out, const Context& context) {
      const RecurrentLayer again =
          call.is_lstm()
              ? RecurrentLayer(Lstm({w[0].view(), w[1].view(), w[6].view(), w[2].view(),
                                     w[3].view(), w[4].view(), w[5].view()},
                                    {kBidirectional, call.gate_order}))
              : Gru({w[0].view(), w[1].view(), w[6].view(), w[7].view(), w[3].view(), w[4].view()},
                    {kBidirectional, call.gate_order});
      again({in[kX], in[kLengths], in[kH0], in[kC0]}, {out[2], out[0], out[1]}, {}, context);
    };
    EXPECT_TRUE(run_plainly(rebuilt) == expected);
  }
}

}  // namespace
}  // namespace onepass::testing
