// The bytes that kernels move to and from global memory, fused and as separate operators.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <fstream>
#include <iterator>
#include <optional>
#include <sstream>
#include <string>

#include "calls.h"
#include "host/storage.h"
#include "kernels/activations.h"
#include "kernels/encoders.h"
#include "kernels/transfers.h"
#include "on_model.h"
#include "support/tester.h"

namespace onepass::testing {
namespace {

namespace kernel = ascend::kernel;
using AscendC::Add;
using AscendC::Adds;
using AscendC::Mul;
using AscendC::Muls;
using DType::kFloat16;
using DType::kFloat32;
using kernel::Floats;

constexpr int kRows = 128;
constexpr int kWidth = 1024;
constexpr ascend::Device kDevice{.cores = 4};

TEST(AscendTraffic, EachInputRowIsReadOnce) {
  Random random(1);
  for (const auto& [width, tiling] : {std::pair{501, Strategy::kNormal},
                                      {9001, Strategy::kSingleRow},
                                      {24001, Strategy::kSingleRow},
                                      {45001, Strategy::kSliceD}}) {
    SCOPED_TRACE(width);
    const Array x = random.normal(kFloat16, {3, width});
    const Array vector = random.normal(kFloat16, {width});
    const auto expect_reads = [&x, tiling = tiling](const Call& call, std::size_t streams,
                                                    int times) {
      Staged staged(call, {.cores = 2});
      run_on_model(staged);
      EXPECT_EQ(plan_on(call, staged.device).strategy == Strategy::kSliceD,
                tiling == Strategy::kSliceD);
      for (std::size_t i = 0; i < streams; ++i) {
        const model::Traffic traffic = model::traffic_of(staged.inputs[i].data);
        EXPECT_EQ(traffic.most_reads, times);
        EXPECT_EQ(traffic.read, times * std::ssize(x.bytes()));
      }
    };
    const Call quant = quant_call({x, x, vector, vector, vector, vector}, {});
    EXPECT_EQ(plan_on(quant, {}).strategy, tiling);
    expect_reads(quant, 2, 1);
    const int times = tiling == Strategy::kSliceD ? 2 : 1;
    expect_reads(layer_norm_call({x, vector, vector}, {}), 1, times);
    expect_reads(group_norm_call({Array(kFloat16, {3, 1, width}, x.values())}, {.num_groups = 1}),
                 1, times);
  }
}

void expect_in_manual(const std::string& figures) {
  std::printf("%s\n", figures.c_str());
  std::ostringstream page;
  page << std::ifstream(ONEPASS_ASCEND_PAGE).rdbuf();
  EXPECT_NE(page.str().find(figures), std::string::npos) << "docs/ascend.md is out of date";
}

/// Huawei's kernel of the same name issues these for each row.
TEST(AscendCounts, TheQuantizerIsWithinAQuarterOfHuaweis) {
  using Three = std::array<double, 3>;
  Random random(1);
  for (const auto& [shape, theirs] : {std::pair{Shape{640, 128}, Three{13, 0.8, 3}},
                                      {{128, 1024}, {19, 3, 3}},
                                      {{40, 4096}, {34, 12, 3}},
                                      {{3, 9024}, {36, 12, 3}}}) {
    const Array x = random.normal(kFloat16, shape);
    const Array vector = random.normal(kFloat16, {shape[1]});
    run_on_model(quant_call({x, x, vector, vector, vector}, {}));
    const model::Counts counts = model::last_counts();
    const std::array ours{counts.vector_instructions, counts.copies, counts.scalar_waits};
    std::ostringstream figures;
    figures.precision(3);
    figures << "| " << shape[0] << " × " << shape[1] << " |";
    for (std::size_t i = 0; i < ours.size(); ++i) {
      const double each = static_cast<double>(ours[i]) / static_cast<double>(shape[0]);
      EXPECT_LE(each, 1.25 * theirs[i]) << to_string(shape) << ", count " << i;
      figures << " " << each << " (" << theirs[i] << ") |";
    }
    expect_in_manual(figures.str());
  }
}

/// Runs calls, and adds up their traffic.
struct Meter {
  Arrays run(const Call& call) {
    Staged staged(call, kDevice);
    Arrays results = run_on_model(staged);
    Inputs tensors = staged.inputs;
    tensors.insert(tensors.end(), staged.outputs.begin(), staged.outputs.end());
    if (!staged.device.workspace.empty())
      tensors.push_back({staged.device.workspace.data(), DType::kUInt8, {1}});
    for (const ConstTensor& tensor : tensors) {
      if (!tensor) continue;
      const model::Traffic traffic = model::traffic_of(tensor.data);
      bytes += traffic.read + traffic.written;
    }
    return results;
  }

  std::int64_t bytes = 0;
};

/// One row of each input and then of each output, a spare row, and a reducer.
struct Row {
  std::vector<Floats> at;
  kernel::Reducer& reducer;
};
using Formula = std::function<void(const Row&)>;

/// One core's share of an operator that moves no more than it must: each row of a matrix once, and
/// each vector once a core.
void run_rows(const Inputs& tensors, std::size_t inputs, const Formula& formula) {
  constexpr int kBytes = 2 * kWidth * kernel::kFloatBytes;
  AscendC::TPipe pipe;
  kernel::Reader reader(pipe, 2 * kWidth, kBytes);
  kernel::Writer writer(pipe, 2 * kWidth, kBytes);
  kernel::Reducer reducer(pipe);
  Row row{{}, reducer};
  while (row.at.size() <= tensors.size())
    row.at.push_back(kernel::Buffer(pipe, 2 * kWidth).from(0));
  kernel::prepare_to_encode();
  const std::int64_t first = AscendC::GetBlockIdx();
  for (std::int64_t index = first; index < kRows; index += AscendC::GetBlockNum()) {
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      const ConstTensor& tensor = tensors[i];
      const bool vector = tensor.shape.rank() == 1;
      const kernel::Matrix matrix{static_cast<std::uint8_t*>(const_cast<void*>(tensor.data)),
                                  ascend::storage_of(tensor), vector ? 0 : tensor.stride(-2)};
      const kernel::Tile tile{index, 1, 0, static_cast<int>(tensor.shape[-1])};
      if (i == inputs) formula(row);
      if (i < inputs) {
        if (!vector || index == first) reader.read(row.at[i], matrix, tile);
      } else if (matrix.type == kernel::kInt8) {
        const kernel::Bytes staged = writer.stage();
        kernel::encode(staged, row.at[i], row.at.back(), matrix.type, tile.columns);
        writer.send(matrix, tile, staged);
      } else {
        writer.write(matrix, tile, row.at[i]);
      }
    }
  }
}

/// A separate operator. With `halved`, it sees only kWidth columns of its first input, from there.
Call separate(const Arrays& inputs, const std::vector<TensorType>& outputs, const Formula& formula,
              std::optional<int> halved = {}) {
  return {inputs, outputs, [=](Inputs in, const Outputs& out, const ascend::Device* device) {
            if (device->plan_only != nullptr) return;
            if (halved) {
              in[0].shape = {kRows, kWidth};
              in[0].data = static_cast<const std::uint16_t*>(in[0].data) + *halved;
            }
            const std::size_t count = in.size();
            in.insert(in.end(), out.begin(), out.end());
            model::launch(device->cores, [&] { run_rows(in, count, formula); });
          }};
}

/// A fused call against the same as separate operators, which round to float16 in between.
class AscendUnfused : public ::testing::Test {
 protected:
  Array noise(const Shape& shape) { return random_.normal(kFloat16, shape); }

  Array step(const Arrays& inputs, const TensorType& output, const Formula& formula,
             std::optional<int> halved = {}) {
    return unfused_.run(separate(inputs, {output}, formula, halved))[0];
  }

  Array add(const Array& a, const Array& b) {
    const auto width = static_cast<int>(a.shape()[-1]);
    return step({a, b}, a.type(), [=](const Row& r) { Add(r.at[2], r.at[0], r.at[1], width); });
  }

  Array activate(int activation, const Array& x, const Shape& shape, std::optional<int> halved) {
    const Formula formula = [=](const Row& r) {
      Muls(r.at[1], r.at[0], 1.0F, kWidth);
      kernel::activate(activation, r.at[1], r.at[2], kWidth);
    };
    return step({x}, {kFloat16, shape}, formula, halved);
  }

  /// Checks that the two agree, and that the manual has their traffic.
  void compare(const Call& call, const Array& unfused, double slack) {
    Meter fused;
    expect_within(fused.run(call)[0], unfused.values(), {slack}, "the first output");
    std::ostringstream figures;
    figures.precision(2);
    figures << "| " << fused.bytes << " | " << unfused_.bytes << " | " << std::fixed
            << static_cast<double>(unfused_.bytes) / static_cast<double>(fused.bytes) << " |";
    expect_in_manual(figures.str());
  }

  Random random_{1};
  Meter unfused_;
  const Array x_ = noise({kRows, kWidth});
  const Array gamma_ = noise({kWidth});
  const TensorType scalars_{kFloat32, {kRows, 1}};
};

TEST_F(AscendUnfused, AddRmsNormDynamicQuant) {
  const Array x2 = noise(x_.shape());
  const Array smooth = noise({kWidth});
  const Array y = step({add(x_, x2), gamma_}, x_.type(), [](const Row& r) {
    Mul(r.at[2], r.at[0], r.at[0], kWidth);
    Muls(r.at[2], r.at[0], 1 / std::sqrt(r.reducer.sum(r.at[2], kWidth) / kWidth), kWidth);
    Mul(r.at[2], r.at[2], r.at[1], kWidth);
  });
  const Formula quantize = [](const Row& r) {
    Mul(r.at[2], r.at[0], r.at[1], kWidth);
    AscendC::Abs(r.at[0], r.at[2], kWidth);
    const float scale = r.reducer.largest(r.at[0], kWidth) / 127;
    Muls(r.at[2], r.at[2], 1 / scale, kWidth);
    AscendC::Duplicate(r.at[3], scale, 1);
  };
  const Array quantized =
      unfused_.run(separate({y, smooth}, {{DType::kInt8, x_.shape()}, scalars_}, quantize))[0];
  compare(quant_call({x_, x2, gamma_, smooth}, {.output_mask = {{true, false, false, false}}}),
          quantized, 1);
}

TEST_F(AscendUnfused, LayerNorm) {
  const Array mean = step({x_}, scalars_, [](const Row& r) {
    AscendC::Duplicate(r.at[1], r.reducer.sum(r.at[0], kWidth) / kWidth, 1);
  });
  const Array variance = step({x_, mean}, scalars_, [](const Row& r) {
    Adds(r.at[0], r.at[0], -r.reducer.first(r.at[1]), kWidth);
    Mul(r.at[0], r.at[0], r.at[0], kWidth);
    AscendC::Duplicate(r.at[2], r.reducer.sum(r.at[0], kWidth) / kWidth, 1);
  });
  const Array y = step({x_, mean, variance, gamma_}, x_.type(), [](const Row& r) {
    Adds(r.at[0], r.at[0], -r.reducer.first(r.at[1]), kWidth);
    Muls(r.at[0], r.at[0], 1 / std::sqrt(r.reducer.first(r.at[2])), kWidth);
    Mul(r.at[4], r.at[0], r.at[3], kWidth);
  });
  compare(layer_norm_call({x_, gamma_}, {.epsilon = 0, .return_stats = true}), y, 1e-4);
}

TEST_F(AscendUnfused, GroupNorm) {
  const Array x = noise({1, kRows, kWidth});
  const Array bias = noise({kRows});
  const Array biased =
      step({x, Array(kFloat16, {kRows, 1}, bias.values())}, x.type(),
           [](const Row& r) { Adds(r.at[2], r.at[0], r.reducer.first(r.at[1]), kWidth); });
  const Array y = unfused_.run(group_norm_call({biased}, {.num_groups = 32}))[0];
  compare(group_norm_call({x, {}, {}, bias}, {.num_groups = 32, .activation = Activation::kSilu}),
          activate(kernel::kSilu, y, x.shape(), {}), 0.01);
}

TEST_F(AscendUnfused, BiasGateGelu) {
  const Array x = noise({kRows, 2 * kWidth});
  const Array bias = noise({2 * kWidth});
  const Array biased = add(x, bias);
  const Array y = step(
      {biased, activate(kernel::kGeluTanh, biased, x_.shape(), 0)}, x_.type(),
      [](const Row& r) { Mul(r.at[2], r.at[0], r.at[1], kWidth); }, kWidth);
  compare(gate_call({x, bias}), y, 0.03);
}

/// The separate operator is the same kernel for one step, as a cell is.
TEST_F(AscendUnfused, DynamicRnnV2) {
  constexpr std::int64_t kSteps = 16;
  constexpr std::int64_t kBatch = 8;
  constexpr std::int64_t kUnits = 64;
  const Array x = noise({kSteps, kBatch, kUnits});
  const Array weights = random_.normal(kFloat16, {kUnits, 4 * kUnits}, 0, 0.1);
  const Values all = x.values();
  Values y;
  Arrays out(3);
  for (auto step = all.begin(); step != all.end(); step += kBatch * kUnits) {
    const Array one(kFloat16, {1, kBatch, kUnits}, {step, step + kBatch * kUnits});
    out = unfused_.run(rnn_call({one, weights, weights, {}, {}, out[1], out[2]}, {}));
    std::ranges::copy(out[0].values(), std::back_inserter(y));
  }
  compare(rnn_call({x, weights, weights}, {}), {kFloat16, x.shape(), y}, 0);
}

}  // namespace
}  // namespace onepass::testing
