#pragma once

// What the tests of our own logic share with those on GE.

#include "cases.h"
#include "graph_launch.h"
#include "host/fusion.h"

namespace onepass::testing {

inline constexpr const char* kQuantizer = "OnepassAddRmsNormDynamicQuant";

/// Its gamma has 64 elements.
inline ascend::graph::Node quantizer(const ascend::graph::Sizes& rows,
                                     const std::vector<ascend::graph::Value>& attributes = {},
                                     int type = ascend::graph::kFloat16) {
  return {ascend::graph::signature_of(kQuantizer),
          {{{type, rows}}, {{type, rows}}, {{type, {64}}}},
          attributes};
}

struct NodeCase {
  ascend::graph::Node node;
  Case expected;
};

/// Each operator that the chip has, in float16, with widths that reach every tiling key.
inline std::vector<NodeCase> node_cases(const ascend::Chip& chip) {
  Random random(1);
  const auto noise = [&](const Shape& shape) { return random.normal(DType::kFloat16, shape); };
  std::vector<NodeCase> all;
  const auto add = [&](const char* type, const Case& each,
                       const std::vector<ascend::graph::Value>& attributes) {
    all.push_back({node_of(type, each.call.inputs, attributes), each});
  };
  for (const Shape& shape : {Shape{0, 8}, {70, 50}, {2, 7000}, {1, 62000}}) {
    const Shape row{shape[1]};
    add(kQuantizer, quant({noise(shape), noise(shape), noise(row), noise(row)}, {0.25}), {0.25F});
    add("OnepassLayerNorm", layer({noise(shape), {}, noise(row)}, {0.5, -1, shape[0] > 1}),
        {0.5F, std::int64_t{-1}, shape[0] > 1});
    add("OnepassGroupNorm",
        group({noise({shape[0], 2, shape[1] / 2}), noise({2})}, {1, 0.5, 0, Activation::kSilu}),
        {std::int64_t{1}, 0.5F, "silu"});
    add("OnepassBiasGateGelu", gate(noise(shape), noise(row)), {});
  }
  if (chip.is_kirin) return all;
  const Array rows = noise({3, 40});
  const QuantType type = chip.has_float8 ? QuantType::kHiFloat8 : QuantType::kInt4;
  add(kQuantizer,
      quant({rows, rows, noise({40}), {}, noise({40}), noise({40})},
            {0.25, 0, {{false, true, false, true}}, type}),
      {0.25F, std::vector{false, true, false, true}, static_cast<std::int64_t>(type)});
  const Call rnn = rnn_call(
      {noise({3, 5, 8}), noise({8, 24}), noise({6, 24}), {}, {DType::kInt32, {5}, {3, 0, 1, 2, 3}}},
      {"ifco", 1, Direction::kReverse});
  // recurrent_test.cc holds the direct launch to float64.
  add("OnepassDynamicRnn",
      {rnn, [rnn](const Arrays& out) { EXPECT_TRUE(out == run_on_model(rnn)); }},
      {"ifco", 1.0F, "REDIRECTIONAL"});
  return all;
}

/// Data 0 to 4, AddRmsNorm 5, Cast 6, DynamicQuant 7 and perhaps 8, and last the graph's outputs.
inline std::vector<ascend::graph::Vertex> fusable_graph(int quantizers) {
  using namespace ascend::graph;  // NOLINT(google-build-using-namespace)
  const Description rows{kFloat16, {4, 1, 8}}, vector{kFloat16, {8}};
  std::vector<Vertex> graph{
      {"Data", {}, {rows}},
      {"Data", {}, {rows}},
      {"Data", {}, {vector}},
      {"Data", {}, {vector}},
      {"Data", {}, {vector}},
      {"AddRmsNorm",
       {End{0, 0}, End{1, 0}, End{2, 0}},
       {rows, {kFloat32, {4, 1, 1}}, rows},
       {{"epsilon", 0.5F}}},
      {"Cast", {End{5, 0}}, {{kFloat32, rows.sizes}}, {{"dst_type", std::int64_t{kFloat32}}}}};
  Vertex outputs{"NetOutput", {End{6, 0}, End{5, 2}}, {}};
  for (std::size_t branch = 0; std::cmp_less(branch, quantizers); ++branch) {
    outputs.inputs.insert(outputs.inputs.end(), {End{graph.size(), 0}, End{graph.size(), 1}});
    graph.push_back({"DynamicQuant",
                     {End{5, 0}, End{3 + branch % 2, 0}},
                     {{2, rows.sizes}, {kFloat32, {4, 1}}}});
  }
  graph.push_back(outputs);
  return graph;
}

/// Each differs from fusable_graph in one way, and must stay as it is on the 910B.
inline std::map<std::string, std::vector<ascend::graph::Vertex>> look_alikes() {
  using namespace ascend::graph;  // NOLINT(google-build-using-namespace)
  std::map<std::string, std::vector<Vertex>> all{{"no quantizer", fusable_graph(0)},
                                                 {"three", fusable_graph(3)}};
  const auto add = [&](const char* name) -> std::vector<Vertex>& {
    return all[name] = fusable_graph(1);
  };
  auto& axes = add("a norm over two axes");
  axes[2].outputs[0].sizes = axes[3].outputs[0].sizes = {1, 8};
  add("a gamma of unknown rank")[2].outputs[0].sizes = {kUnknownRank};
  add("x2 broadcasts")[1].outputs[0].sizes = {8};
  add("a vector for each expert")[3].outputs[0].sizes = {2, 8};
  add("groups")[7].inputs.emplace_back(End{4, 0});
  add("groups and no smoothing")[7].inputs = {End{5, 0}, {}, End{4, 0}};
  add("scales for each channel")[7].attributes["quant_mode"] = "perchannel";
  add("an offset")[7].attributes["is_symmetrical"] = false;
  add("a cast to another type")[6].attributes["dst_type"] = std::int64_t{kBFloat16};
  add("a vector of another type")[3].outputs[0].type = kBFloat16;
  add("a type that the chip lacks")[7].attributes["dst_type"] = std::int64_t{36};
  for (Vertex& vertex : std::span(add("float32")).first(5)) vertex.outputs[0].type = kFloat32;
  add("a reader of rstd").back().inputs.emplace_back(End{5, 1});
  add("a quantizer of the sum")[7].inputs[0] = End{5, 2};
  add("a control edge in")[6].after = {4};
  add("a control edge out").back().after = {7};
  auto& cycle = add("a vector that is computed from the sum");
  cycle[3] = {"Other", {End{5, 2}}, cycle[3].outputs};
  (all["two types"] = fusable_graph(2))[8].attributes["dst_type"] = std::int64_t{29};
  return all;
}

}  // namespace onepass::testing
