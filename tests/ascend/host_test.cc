// Plans, refusals, and what must not change a result's bits.

#include "calls.h"
#include "on_model.h"
#include "support/tester.h"

namespace onepass::testing {
namespace {

using ascend::Device;
using DType::kBFloat16;
using DType::kFloat16;
using DType::kFloat32;
using Kind = Error::Kind;

Array zeros(const Shape& shape) { return Array({kFloat16, shape}); }

/// Each operator on two rows of this width, with parameters.
std::vector<Call> each_operator(std::int64_t width) {
  Random random(1);
  const Array x = random.normal(kBFloat16, {2, width}, 1);
  const Array vector = random.normal(kBFloat16, {width});
  const Array channels = random.normal(kFloat32, {2});
  return {quant_call({x, random.normal(kBFloat16, x.shape()), vector, vector, vector, vector}, {}),
          layer_norm_call({x, vector, vector}, {.return_stats = true}),
          group_norm_call({random.normal(kBFloat16, {2, 2, width / 2}), channels, {}, channels},
                          {.num_groups = 1, .return_stats = true}),
          gate_call({x, vector})};
}

TEST(AscendHost, BitsDoNotDependOnCoresOrTiling) {
  const Device small{.cores = 1, .ub_bytes = 104 * 1024L};
  std::array<bool, 4> retiled{};
  for (const std::int64_t width : {2500, 4500, 8000, 24000}) {
    const std::vector<Call> calls = each_operator(width);
    for (std::size_t i = 0; i < calls.size(); ++i) {
      const Call& call = calls[i];
      EXPECT_TRUE(run_on_model(call) == run_on_model(call, small)) << width;
      retiled.at(i) |= plan_on(call, {}).strategy != plan_on(call, small).strategy;
    }
  }
  EXPECT_EQ(retiled, (std::array{true, true, true, true}));
}

TEST(AscendHost, AGammaOverSeveralAxesMakesThemOneRow) {
  Random random(1);
  const Array x = random.normal(kFloat16, {3, 5, 14});
  const Array gamma = random.normal(kFloat16, {5, 14});
  const Array flat(kFloat16, {70}, gamma.values());
  const Arrays out = run_on_model(quant_call({x, {}, gamma, gamma}, {}));
  const Arrays expected =
      run_on_model(quant_call({{kFloat16, {3, 70}, x.values()}, {}, flat, flat}, {}));
  EXPECT_EQ(out[0].shape(), x.shape());
  EXPECT_EQ(out[5].shape(), Shape{3});
  for (std::size_t i = 0; i < out.size(); ++i) EXPECT_EQ(out[i].bytes(), expected[i].bytes());
}

TEST(AscendHost, NormsRunInPlace) {
  for (const std::int64_t width : {100, 9000, 45000}) {
    const std::vector<Call> calls = each_operator(width);
    for (std::size_t i = 0; i < 3; ++i) {
      Staged staged(calls[i], {.cores = 1});
      // For the quantizer, x takes x1's place and y4 takes x2's.
      staged.outputs[i == 0 ? 4 : 0].data = const_cast<void*>(staged.inputs[0].data);
      if (i == 0) staged.outputs[3].data = const_cast<void*>(staged.inputs[1].data);
      EXPECT_TRUE(run_on_model(staged) == run_on_model(calls[i])) << width << ", operator " << i;
    }
  }
}

Plan quant_plan(const Shape& shape) {
  const TensorType rows{kFloat16, shape};
  const TensorType vector{kFloat16, {shape[-1]}};
  const AddRmsNormDynamicQuantInputs in{rows, rows, vector, vector};
  const AddRmsNormDynamicQuantOptions options{.output_mask = {{true, false, false, false}}};
  const auto types = infer_add_rms_norm_dynamic_quant(in, options);
  Plan plan;
  ascend::add_rms_norm_dynamic_quant(in, {.y1 = types.y1, .x = types.x, .scale1 = types.scale1},
                                     options, {.plan_only = &plan});
  return plan;
}

TEST(AscendHost, PlansWithoutData) {
  EXPECT_EQ(quant_plan({1L << 33, 3072}).strategy, Strategy::kNormal);
  EXPECT_EQ(quant_plan({1000, 3073}).strategy, Strategy::kSingleRow);
  EXPECT_EQ(quant_plan({1000, 32128}).scratch_bytes, 0);
  const Plan sliced = quant_plan({7, 32129});
  EXPECT_EQ(sliced.strategy, Strategy::kSliceD);
  EXPECT_EQ(sliced.tasks, 7);
  EXPECT_EQ(sliced.scratch_bytes, sizeof(float) * 7 * 32192);
  EXPECT_EQ(quant_plan({1000, 64}).tasks, 40);
}

TEST(AscendHost, AnEmptyBatchStartsNoKernel) {
  for (const Call& call :
       {quant_call({zeros({0, 8}), {}, zeros({8})}, {}), layer_norm_call({zeros({3, 0, 8})}, {}),
        group_norm_call({zeros({0, 4, 8})}, {.num_groups = 2}), gate_call({zeros({3, 0})})}) {
    EXPECT_EQ(plan_on(call, {}).tasks, 0);
    EXPECT_TRUE(run_on_model(call)[0].bytes().empty());
  }
}

void refuses(const Call& call, const std::string& text, const Device& device = {}) {
  expect_error([&] { run_on_model(call, device); }, Kind::kValue, text);
}

TEST(AscendHost, RefusesWhatTheKernelsLack) {
  const Array x = zeros({2, 4, 8});
  refuses(quant_call({x, x, zeros({8})}, {.dst_type = QuantType::kHiFloat8}),
          "ascend::add_rms_norm_dynamic_quant: dst_type must be int8 or int4");
  refuses(quant_call({x, x, zeros({8})}, {.rotate = true}), "rotate must be off");
  refuses(layer_norm_call({x, zeros({2, 1, 8})}, {}),
          "gamma must have the normalized shape [8], got [2, 1, 8]");
  refuses(layer_norm_call({x, {}, zeros({8})}, {.axis = 1}),
          "beta must have the normalized shape [4, 8], got [8]");
  refuses(layer_norm_call({x, zeros({3})}, {}), "gamma must broadcast");
  refuses(layer_norm_call({zeros({2, 0})}, {}), "1 to 2^30 elements, got 0");
  refuses(group_norm_call({x}, {.num_groups = 2, .activation = Activation::kGelu}),
          "activation must be none, silu, gelu_tanh or relu, got gelu");
  refuses(group_norm_call({x}, {.num_groups = 2, .activation = Activation::kQuickGelu}),
          "got quick_gelu");
  refuses(gate_call({x}), "cores must be from 1 to 65535, got 0", {.cores = 0});
  refuses(gate_call({x}), "ub_bytes must hold the buffers of one tile", {.ub_bytes = 1024});
  refuses(gate_call({x}), "ub_bytes must be at most 188416", {.ub_bytes = 1 << 20});
  expect_error([] { quant_plan({1, 1L << 31}); }, Kind::kValue, "1 to 2^30 elements");
}

TEST(AscendHost, RefusesBadMemory) {
  const Call call = quant_call({zeros({1, 50000}), {}, zeros({50000})}, {});
  const auto spoiled = [&](const std::string& text, const std::function<void(Staged&)>& spoil) {
    Staged staged(call, {});
    spoil(staged);
    expect_error([&] { run_on_model(staged); }, Kind::kValue, text);
  };
  spoiled("the workspace must have at least 200192 bytes, got 0",
          [](Staged& staged) { staged.device.workspace = {}; });
  spoiled("the workspace must be apart from x1",
          [](Staged& staged) { staged.inputs[0].data = staged.device.workspace.data(); });
  spoiled("x1 must be dense and row-major, got stride 0 along axis 1",
          [](Staged& staged) { staged.inputs[0].strides[1] = 0; });
  spoiled("x1 must have data", [](Staged& staged) { staged.inputs[0].data = nullptr; });
  spoiled("outputs y4 and x must not overlap",
          [](Staged& staged) { staged.outputs[4] = staged.outputs[3]; });

  const Call one_row = layer_norm_call({zeros({8}), zeros({8})}, {});
  Staged staged(one_row, {});
  staged.inputs[1] = staged.outputs[0];
  expect_error([&] { staged.run(); }, Kind::kValue, "output y must be apart from gamma");
}

}  // namespace
}  // namespace onepass::testing
