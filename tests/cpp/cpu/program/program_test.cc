#include <algorithm>
#include <numeric>

#include "cpu/gemm/small_product.h"
#include "support/program_reference.h"
#include "support/tester.h"

namespace onepass::testing {
namespace {

using DType::kFloat32;
using program::Columns;
using program::Program;

/// The same steps, returning every value. Nothing in it can be overwritten or left out.
ProgramCall showing_all(ProgramCall call) {
  call.results.clear();
  for (const Columns& value : call.values) call.results.push_back({value, true});
  return call;
}

Array columns_of(const Arrays& values, const Columns& columns, DType dtype) {
  const Array& whole = values[static_cast<std::size_t>(columns.value)];
  const Values all = whole.values();
  Values part;
  for (auto row = all.begin(); row != all.end(); row += whole.shape()[-1]) {
    part.insert(part.end(), row + columns.start, row + columns.start + columns.width);
  }
  return {dtype, whole.shape().with(-1, columns.width), part};
}

Scenario program_scenario(const ProgramCall& call) {
  return {.inputs = call.tensors(),
          .outputs = call.result_types(),
          .run = [call, program = call.compile()](
                     const Inputs& in, const Outputs& out,
                     const Context& context) { program(call.inputs(in), out, context); },
          .check =
              [call](const Arrays& out) {
                const Arrays values = showing_all(call).run();
                check_steps(call, values);
                for (std::size_t index = 0; index < out.size(); ++index) {
                  EXPECT_TRUE(out[index] ==
                              columns_of(values, call.results[index].x, out[index].dtype()))
                      << "result " << index;
                }
              }};
}

/// Runs each phase's pieces in a random order, on random members.
Arrays run_shuffled(const ProgramCall& call, int threads, Random& random) {
  const SerialExecutor executor(threads);
  return call.run_with(
      [&](const Program& program, const program::Inputs& in, std::span<const Tensor> out) {
        Plan plan;
        program(in, out, {.executor = &executor, .plan_only = &plan});
        std::vector<std::byte> scratch(plan.scratch_bytes, std::byte{0xFF});
        program.rehearse(in, out, {.executor = &executor, .scratch = scratch},
                         [&](std::int64_t count, FunctionRef<int, std::int64_t> body) {
                           std::vector<std::int64_t> left(static_cast<std::size_t>(count));
                           std::iota(left.begin(), left.end(), 0);
                           for (; !left.empty(); left.pop_back()) {
                             std::swap(left.back(), left.begin()[random.below(std::ssize(left))]);
                             body(static_cast<int>(random.below(plan.tasks)), left.back());
                           }
                         });
      });
}

TEST(Program, RandomStepsInAnyLayoutAndPlan) {
  for (int seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const std::int64_t sequences = 1 + random.below(5);
    test_everywhere(program_scenario(random_program(random, sequences, 1 + random.below(40))));
  }
}

TEST(Program, NoPieceDependsOnAnotherOfItsPhase) {
  for (int seed = 100; seed < 500; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const std::int64_t sequences = random.pick(std::array{1, 2, 6, 12});
    const ProgramCall call = random_program(random, sequences, random.pick(std::array{1, 9, 90}));
    const Arrays values = showing_all(call).run();
    for (const int threads : {1, 2, 3, 16}) {
      const Arrays out = run_shuffled(call, threads, random);
      for (std::size_t index = 0; index < out.size(); ++index) {
        ASSERT_TRUE(out[index] == columns_of(values, call.results[index].x, out[index].dtype()))
            << "result " << index << " on " << threads << " threads";
      }
    }
  }
}

TEST(Program, TransformerLayers) {
  Random random(1);
  test_everywhere(program_scenario(transformer_layer(random, {64, 2, 2, 160, false}, 10, 30)));
  test_everywhere(program_scenario(transformer_layer(random, {96, 6, 2, 144, true}, 1, 130)));
}

TEST(Program, ASequenceHasTheSameBitsAloneBatchedAndPacked) {
  for (const int variant : {0, 1, 2, 3}) {
    Random random(2);
    ProgramCall batched = transformer_layer(random, {64, 4, 2, 96, variant % 2 == 1}, 7, 100);
    const Array in_float = batched.run()[0];
    for (program::Step& step : batched.steps) {
      if (auto* const attention = std::get_if<program::Attention>(&step))
        attention->quantize = variant > 1;
    }
    EXPECT_EQ(batched.run()[0] == in_float, variant < 2 || !cpu::pairs_are_quicker());
    const Values x = batched.rows[0].values();
    const Values lengths{100, 3, 0, 100, 77, 100, 1};
    ProgramCall packed = batched;
    ProgramCall alone = batched;
    Values rows;
    Values expected;
    const Values all = batched.run()[0].values();
    for (std::size_t index = 0; index < lengths.size(); ++index) {
      const auto first = static_cast<std::ptrdiff_t>(index) * 6400;
      const auto length = static_cast<std::int64_t>(lengths[index]);
      const Values own(x.begin() + first, x.begin() + first + 64 * length);
      alone.rows = {{kFloat32, {length, 64}, own}};
      const Values y = alone.run()[0].values();
      if (length == 100) {
        EXPECT_TRUE(std::equal(y.begin(), y.end(), all.begin() + first));
      }
      rows.insert(rows.end(), own.begin(), own.end());
      expected.insert(expected.end(), y.begin(), y.end());
    }
    packed.rows = {{kFloat32, {std::ssize(rows) / 64, 64}, rows}};
    packed.lengths = {DType::kInt64, {7}, lengths};
    EXPECT_EQ(packed.run()[0].values(), expected);
  }
}

TEST(Program, RowsLongerThanASlice) {
  Random random(3);
  const Columns x{0, 0, 20000};
  ProgramCall call;
  call.values = {x, {1, 0, x.width}, {2, 0, x.width}};
  call.steps = {program::Add{x, x}, program::Norm{call.values[1], x.width, false, 1e-5}};
  call.results = {{call.values[2]}};
  call.rows = {random.normal(kFloat32, {1, 3, x.width})};
  test_instruction_sets(program_scenario(call));
}

TEST(Program, EmptyBatches) {
  for (const auto& [sequences, tokens] : {std::pair{0, 5}, {3, 0}, {0, 0}}) {
    Random random(4);
    const ProgramCall call = transformer_layer(random, {32, 2, 1, 32, true}, sequences, tokens);
    EXPECT_EQ(call.run()[0].shape(), Shape({sequences, tokens, 32}));
  }
}

class CountingExecutor final : public Executor {
 public:
  int concurrency() const override { return 22; }
  void run(int count, Task task, void* state) const override {
    ++regions;
    SerialExecutor(1).run(count, task, state);
  }

  mutable int regions = 0;
};

TEST(Program, ACallIsOneRegionWithScratchForAFewSequences) {
  Random random(5);
  const LayerSizes sizes{128, 2, 2, 512, false};
  for (const auto& [sequences, strategy] :
       {std::pair{1, Strategy::kNormal}, {22, Strategy::kSequences}, {23, Strategy::kNormal}}) {
    const ProgramCall call = transformer_layer(random, sizes, sequences, 40);
    const CountingExecutor executor;
    Plan plan;
    call.run({.executor = &executor, .plan_only = &plan});
    EXPECT_EQ(plan.strategy, strategy);
    call.run({.executor = &executor});
    EXPECT_EQ(executor.regions, 1);
  }
  const auto scratch_for = [&](std::int64_t sequences) {
    const SerialExecutor executor(1);
    Plan plan;
    transformer_layer(random, sizes, sequences, 64)
        .run({.executor = &executor, .plan_only = &plan});
    return plan.scratch_bytes;
  };
  EXPECT_EQ(scratch_for(4), scratch_for(40));
}

TEST(Program, RefusesBadSteps) {
  Random random(6);
  const Array weight = random.normal(kFloat32, {8, 8});
  const Array smooth = random.normal(kFloat32, {8}, 5, 0.1);
  const QuantizedLinear layer({weight.view()});
  const QuantizedLinear smoothed({.weight = weight.view(), .smooth_scale = smooth.view()});
  const Columns x{0, 0, 8};
  const Columns half{0, 4, 4};
  using namespace program;
  using program::Attention, program::Norm, program::Rotary;  // Other tests have these names too.
  using enum Activation;
  const std::vector<std::pair<Step, std::string>> faults{
      {Add{x, {1, 0, 8}}, "other must be one of the 1 values so far, got value 1"},
      {Add{{0, 1, 8}, x}, "x must be some of the 8 columns of value 0, got 8 from 1 on"},
      {Add{{0, -1, 4}, half}, "x must be some of the 8 columns"},
      {Add{x, half}, "other must have 8 columns, got 4"},
      {Norm{x, 3, false, 0}, "size must divide the 8 columns of x, got 3"},
      {Norm{x, 8, false, -1}, "epsilon must be finite"},
      {Norm{x, 8, false, 0, -1}, "gamma must be the place of an operand, got -1"},
      {Linear{x, {}}, "there must be from 1 to 4 layers, got 0"},
      {Linear{half, {layer}}, "x must have 8 columns, got 4"},
      {Linear{x, {layer, smoothed}}, "layers that read the same rows must have the same smooth"},
      {Linear{x, {layer, layer}, kRelu}, "only a single layer may have an activation"},
      {Linear{x, {layer}, kRelu, Gate::kFirst, x}, "residual must have 4 columns, got 8"},
      {Mlp{x, layer, layer, kSilu, smoothed}, "layers that read the same rows must have the same"},
      {Mlp{x, layer, layer, kSilu, Gate::kFirst}, "down must take the 4 results of up"},
      {Activate{x, kNone}, "activation must be"},
      {Scale{x, INFINITY}, "factor must be a finite float32"},
      {Gather{x, 2, 4}, "the 8 columns of x must end with a run"},
      {Gather{x, 2, 0}, "the 8 columns of x must end with a run"},
      {Rotary{x, 3, 2, false, 0, 1}, "size must divide the 8 columns"},
      {Rotary{x, 4, 3, false, 0, 1}, "rotated must be even, and from 2 to the size 4, got 3"},
      {CacheWrite{x, half, 0, 1}, "v must have 8 columns, got 4"},
      {CacheWrite{x, x, 0, 3}, "num_heads must divide the 8 columns of k, got 3"},
      {CacheRead{x, -1, 2, 2, 1}, "cache must be the place of a cache, got -1"},
      {Attention{x, x, x, 3, 3, 1}, "attention: num_heads must divide the 8 columns of q"},
      {Attention{x, half, x, 2, 2, 1}, "attention: q and k must have the same head size"},
  };
  for (const auto& fault : faults) {
    expect_error(
        [&] { Program(std::array<std::int64_t, 1>{8}, {&fault.first, 1}, {{program::Result{x}}}); },
        Error::Kind::kValue, "program: steps[0]: " + fault.second);
  }
  expect_error([&] { Program({}, {}, {{program::Result{x}}}); }, Error::Kind::kValue,
               "there must be a row input and a result");
}

TEST(Program, RefusesBadTensorsBeforeItWrites) {
  Random random(7);
  ProgramCall good = transformer_layer(random, {32, 2, 1, 32, true}, 2, 5);
  // The operands are a gamma, cos, sin, a gamma and this mask.
  std::get<program::Attention>(good.steps[4]).mask = 4;
  good.operands.push_back(random.normal(kFloat32, {2, 1, 5, 5}));
  const Program program = good.compile();
  const auto expect_refusal = [&](const std::string& text, const auto& spoil,
                                  Error::Kind kind = Error::Kind::kValue) {
    ProgramCall call = good;
    spoil(call);
    const Arrays arrays = call.tensors();
    Inputs in;
    for (const Array& array : arrays) in.push_back(array.view());
    Array y(call.rows[0].type());
    expect_error([&] { program(call.inputs(in), {{y.view()}}); }, kind, text);
    EXPECT_TRUE(y == Array(y.type()));
  };
  const auto operand = [&](std::size_t index, const Shape& shape, DType dtype = kFloat32) {
    return [=](ProgramCall& call) { call.operands[index] = Array({dtype, shape}); };
  };
  const auto packed = [&](const Values& lengths, const Values& positions) {
    return [=](ProgramCall& call) {
      call.rows[0] = Array({kFloat32, {3, 32}});
      call.lengths = {DType::kInt64, {std::ssize(lengths)}, lengths};
      call.positions = {DType::kInt64, {std::ssize(positions)}, positions};
    };
  };
  expect_refusal("rows[0] must have shape [2, 5, 32], got [2, 5, 31]",
                 [](ProgramCall& call) { call.rows[0] = Array({kFloat32, {2, 5, 31}}); });
  expect_refusal("rows[0] must be [T, W] or [B, S, W]",
                 [](ProgramCall& call) { call.rows[0] = Array({kFloat32, {32}}); });
  expect_refusal("there must be 1 row inputs, got 2",
                 [](ProgramCall& call) { call.rows.push_back(call.rows[0]); });
  expect_refusal("there must be 5 operands, got 4",
                 [](ProgramCall& call) { call.operands.pop_back(); });
  expect_refusal("gamma (operands[3]) must broadcast", operand(3, {31}));
  expect_refusal("gamma (operands[3]) must be float32", operand(3, {32}, DType::kInt32),
                 Error::Kind::kType);
  expect_refusal("gamma (operands[0]) is required", operand(0, {}, DType::kNone),
                 Error::Kind::kType);
  expect_refusal("steps[2]: cos must be [2 or 1, S, 16 or 8]", operand(1, {3, 5, 16}));
  expect_refusal("steps[2]: sin must be [2 or 1, S, 16 or 8]", operand(2, {1, 5, 4}));
  expect_refusal("sin must have a row for each position from 0 to 4", operand(2, {1, 4, 16}));
  expect_refusal("steps[4]: attention: mask must broadcast", operand(4, {2, 1, 5, 4}));
  expect_refusal("lengths and positions need packed rows",
                 [](ProgramCall& call) { call.lengths = Array({DType::kInt32, {2}}); });
  expect_refusal("lengths must add up to the 3 rows, got 2", packed({1, 1}, {0, 0, 0}));
  expect_refusal("lengths must not be negative", packed({-1, 4}, {0, 0, 0}));
  expect_refusal("positions must have shape [3]", packed({1, 2}, {0, 0}));
  expect_refusal("positions[1] must not be negative", packed({1, 2}, {0, -1, 0}));
  expect_refusal("cos must have a row for each position from 0 to 5", packed({1, 2}, {0, 0, 5}));

  const ConstTensor huge = TensorType{kFloat32, {1 << 20, 1 << 20, 32}};
  expect_error([&] { program.infer({&huge, 1}); }, Error::Kind::kValue, "at most 2^28 rows");

  Arrays arrays = good.tensors();
  Inputs in;
  for (const Array& array : arrays) in.push_back(array.view());
  expect_error([&] { program(good.inputs(in), {{arrays[0].view()}}); }, Error::Kind::kValue,
               "results[0] overlaps rows[0]");
  expect_error([&] { program(good.inputs(in), {}); }, Error::Kind::kValue,
               "there must be 1 outputs, got 0");
}

}  // namespace
}  // namespace onepass::testing
