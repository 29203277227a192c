// Builds a graph of the add + RMSNorm + quantize operator, runs it in a session of CANN's graph
// engine, and compares the results with the CPU's. It exits with 1 if they differ.

#include <onepass/onepass.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <random>
#include <stdexcept>
#include <vector>

#include "ge/ge_api.h"
#include "graph/operator_factory.h"
#include "onepass_proto.h"

namespace {

constexpr std::int64_t kRows = 4;
constexpr std::int64_t kWidth = 8;

/// An input, as the bits of float16 values from 0.25 to 2.
struct Input {
  Input(const char* port, const onepass::Shape& sizes, std::minstd_rand& random)
      : name(port), shape(sizes), bits(static_cast<std::size_t>(sizes.elements())) {
    for (std::uint16_t& value : bits) value = static_cast<std::uint16_t>(0x3400 + random() % 0xC00);
  }

  onepass::ConstTensor view() const { return {bits.data(), onepass::DType::kFloat16, shape}; }

  const char* name;
  onepass::Shape shape;
  std::vector<std::uint16_t> bits;
};

struct Quantized {
  std::array<std::int8_t, kRows * kWidth> values{};
  std::array<float, kRows> scales{};
};

void check(ge::Status status) {
  if (status != ge::SUCCESS) throw std::runtime_error(ge::GEGetErrorMsgV2().GetString());
}

std::array<Quantized, 2> on_the_device(const std::vector<Input>& inputs) {
  ge::op::OnepassAddRmsNormDynamicQuant node("quantizer");
  std::vector<ge::Operator> sources;
  std::vector<ge::Tensor> tensors;
  for (const Input& input : inputs) {
    const ge::Shape shape({input.shape.begin(), input.shape.end()});
    const ge::TensorDesc type(shape, ge::FORMAT_ND, ge::DT_FLOAT16);
    ge::Operator data = ge::OperatorFactory::CreateOperator(input.name, "Data");
    data.SetAttr("index", std::ssize(sources));
    data.UpdateInputDesc("x", type);
    data.UpdateOutputDesc("y", type);
    node.SetInput(input.name, data).UpdateInputDesc(input.name, type);
    sources.push_back(data);
    tensors.emplace_back(type, reinterpret_cast<const std::uint8_t*>(input.bits.data()),
                         2 * input.bits.size());
  }
  ge::Graph graph("example");
  const std::vector<std::size_t> ports{0, 5, 1, 6};  // y1, scale1, y2, scale2
  graph.SetInputs(sources).SetOutputs(
      {std::pair<ge::Operator, std::vector<std::size_t>>(node, ports)});

  ge::Session session(std::map<ge::AscendString, ge::AscendString>{});
  std::vector<ge::Tensor> outputs;
  check(session.AddGraph(0, graph));
  check(session.RunGraph(0, tensors, outputs));
  std::array<Quantized, 2> results;
  for (std::size_t branch = 0; branch < results.size(); ++branch) {
    auto& [values, scales] = results[branch];
    std::memcpy(values.data(), outputs.at(2 * branch).GetData(), sizeof(values));
    std::memcpy(scales.data(), outputs.at(2 * branch + 1).GetData(), sizeof(scales));
  }
  return results;
}

std::array<Quantized, 2> on_the_cpu(const std::vector<Input>& in) {
  using enum onepass::DType;
  std::array<Quantized, 2> out;
  std::vector<std::uint16_t> sum(kRows * kWidth);
  const onepass::Shape& rows = in[0].shape;
  onepass::add_rms_norm_dynamic_quant(
      {in[0].view(), in[1].view(), in[2].view(), in[3].view(), in[4].view()},
      {.y1 = {out[0].values.data(), kInt8, rows},
       .y2 = {out[1].values.data(), kInt8, rows},
       .x = {sum.data(), kFloat16, rows},
       .scale1 = {out[0].scales.data(), kFloat32, {kRows, 1}},
       .scale2 = {out[1].scales.data(), kFloat32, {kRows, 1}}},
      {.output_mask = {{true, true, false, false}}});
  return out;
}

/// A value that lies on a boundary may round either way.
bool agree(const Quantized& one, const Quantized& other) {
  return std::ranges::equal(one.values, other.values,
                            [](int a, int b) { return std::abs(a - b) <= 1; }) &&
         std::ranges::equal(one.scales, other.scales,
                            [](float a, float b) { return std::abs(a - b) <= 1e-4F * b; });
}

}  // namespace

int main() {
  try {
    std::minstd_rand random(std::random_device{}());
    const std::vector<Input> inputs{{"x1", {kRows, 1, kWidth}, random},
                                    {"x2", {kRows, 1, kWidth}, random},
                                    {"gamma", {kWidth}, random},
                                    {"smooth_scale1", {kWidth}, random},
                                    {"smooth_scale2", {kWidth}, random}};
    check(
        ge::GEInitialize(std::map<ge::AscendString, ge::AscendString>{{"ge.exec.deviceId", "0"}}));
    const bool is_same = std::ranges::equal(on_the_device(inputs), on_the_cpu(inputs), agree);
    check(ge::GEFinalize());
    std::printf("Both quantized results %s the CPU's.\n", is_same ? "agree with" : "DIFFER from");
    return is_same ? 0 : 1;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 2;
  }
}
