// The chips' profiles, and what the graph engine asks of a node, without the graph engine.

#include <set>

#include "base/checker.h"
#include "cpu/quantize/float8_values.h"
#include "graph_cases.h"
#include "schema/table.h"

namespace onepass::testing {
namespace {

using namespace ascend::graph;  // NOLINT(google-build-using-namespace)
using ascend::Chip;

std::vector<Sizes> sizes_of(const Node& node) {
  std::vector<Sizes> sizes;
  for (const Description& output : infer(node)) sizes.push_back(output.sizes);
  return sizes;
}

TEST(AscendChips, AreKnownByTheirModels) {
  EXPECT_EQ(ascend::chip_named("Ascend910B3"), &ascend::kAscend910B);
  EXPECT_EQ(ascend::chip_named("Ascend950PR_9589"), &ascend::kAscend950);
  EXPECT_EQ(ascend::chip_named("KirinX90"), &ascend::kKirinX90);
  EXPECT_EQ(ascend::chip_named("Ascend910"), nullptr);
}

TEST(AscendChips, EachNodesTilingDrivesItsKernelToTheFloat64Result) {
  for (const Chip* chip : ascend::kChips) {
    std::map<std::string_view, std::set<int>> keys;
    for (const auto& [node, expected] : node_cases(*chip)) {
      const Tiling tiling = tile(node, {.chip = chip});
      SCOPED_TRACE(join(chip->name, " ", node.signature->type, " ", tiling.key));
      keys[node.signature->entry].insert(tiling.key);
      EXPECT_LE(tiling.cores, chip->cores);
      expected.check(
          as_arrays(launch_node(*node.signature, tiling, *chip, expected.call.inputs, infer(node)),
                    expected.call.outputs));
    }
    EXPECT_EQ(keys["add_rms_norm_dynamic_quant"], (std::set{0, 1, 2, 3}));
    EXPECT_EQ(keys["layer_norm"], (std::set{0, 1, 2, 3}));
    EXPECT_EQ(keys["group_norm"], (std::set{0, 2, 3}));
    EXPECT_EQ(keys["bias_gate_gelu"], (std::set{0, 1, 3}));
  }
}

TEST(AscendChips, ALargerBufferHoldsLongerRows) {
  const auto key = [](const Chip& chip, std::int64_t width) {
    Node node = quantizer({2, width});
    node.inputs[2] = {kFloat16, {width}};
    return tile(node, {.chip = &chip}).key;
  };
  EXPECT_EQ(std::pair(key(ascend::kAscend910B, 40000), key(ascend::kAscend950, 40000)),
            std::pair(3, 2));
  EXPECT_EQ(std::pair(key(ascend::kKirin9030, 24000), key(ascend::kAscend910B, 24000)),
            std::pair(3, 2));
}

TEST(AscendChips, The950WritesTheCpusEightBitFloats) {
  using enum QuantType;
  Random random(1);
  for (const auto& [type, table, largest] : {std::tuple{kFloat8E4M3FN, cpu::kE4M3FNValues, 448.0F},
                                             {kFloat8E5M2, cpu::kE5M2Values, 57344.0F},
                                             {kHiFloat8, cpu::kHiFloat8Values, 32768.0F}}) {
    // A row of ones leaves gamma as it is: each value, each tie, and the floats on both sides.
    std::set<float> known;
    std::ranges::copy_if(table, std::inserter(known, known.end()),
                         [top = largest](float x) { return std::abs(x) <= top; });
    Values gamma{largest};
    for (auto low = known.begin(); *low < largest; ++low) {
      const float tie = (*low + *std::next(low)) / 2;
      gamma.insert(gamma.end(),
                   {*low, tie, std::nextafter(tie, *low), std::nextafter(tie, largest)});
    }
    const Shape row{std::ssize(gamma)};
    const Call call = quant_call(
        {{DType::kFloat32, row, Values(gamma.size(), 1)}, {}, {DType::kFloat32, row, gamma}},
        {.epsilon = 0, .dst_type = type});
    EXPECT_TRUE(run_on_model(call, {.chip = &ascend::kAscend950})[0] == run_on_cpu(call)[0])
        << name_of(type);
    for (const Shape& shape : {Shape{37, 75}, {1, 60001}}) {
      const Array vector = random.normal(DType::kBFloat16, {shape[1]});
      quant({random.normal(DType::kBFloat16, shape), {}, vector, vector, vector},
            {.dst_type = type})
          .test({.chip = &ascend::kAscend950});
    }
  }
}

TEST(AscendChips, AKirinRefusesWhatItLacksByName) {
  for (const Chip* chip : {&ascend::kKirinX90, &ascend::kKirin9030}) {
    const auto refuses = [&](const Node& node, const std::string& text,
                             Error::Kind kind = Error::Kind::kValue) {
      expect_error([&] { tile(node, {.chip = chip}); }, kind, join(text, " the ", chip->name));
    };
    refuses(quantizer({8, 64}, {}, kBFloat16), "x1 must be float16 on", Error::Kind::kType);
    refuses(quantizer({8, 64}, {1e-6F, std::vector<bool>(), std::int64_t{29}}),
            "dst_type must be int8 on");
    refuses(quantizer({8, 64}, {1e-6F, std::vector{true, false, false, false}}),
            "output_mask must be left out on");
    Node shifted = quantizer({8, 64});
    shifted.inputs.insert(shifted.inputs.end(), {{}, {}, shifted.inputs[2]});
    refuses(shifted, "beta must be left out on");
    refuses(node_cases(ascend::kAscend910B).back().node, "dynamic_rnn_v2:");
  }
}

TEST(AscendGraph, SignaturesFollowTheTable) {
  for (const Signature& signature : signatures()) {
    const table::Operator& op = table::operator_named(signature.entry);
    std::vector<table::Parameter> inputs;
    std::ranges::copy_if(op.parameters, std::back_inserter(inputs), &table::Parameter::is_input);
    EXPECT_TRUE(
        std::ranges::equal(signature.inputs, inputs, {}, &Port::name, &table::Parameter::name));
    EXPECT_TRUE(
        std::ranges::equal(signature.outputs, op.outputs, {}, &Port::name, &table::Output::name));
    for (const Attribute& attribute : signature.attributes) {
      const auto parameter =
          std::ranges::find(op.parameters, attribute.name, &table::Parameter::name);
      ASSERT_NE(parameter, op.parameters.end());
      EXPECT_EQ(attribute.is_required, parameter->required);
      if (const auto* const number = std::get_if<double*>(&parameter->default_value)) {
        EXPECT_EQ(attribute.usual, Value(static_cast<float>(**number)));
      }
    }
  }
  const Signature& first = signatures()[0];
  EXPECT_EQ(typings(first, ascend::kAscend910B).size(), 6);
  EXPECT_EQ(typings(first, ascend::kAscend950).size(), 15);
  EXPECT_EQ(typings(first, ascend::kKirinX90).size(), 1);
  EXPECT_TRUE(typings(signatures().back(), ascend::kKirinX90).empty());
}

TEST(AscendGraph, TheQuantizerInfersAsCannDoes) {
  const Sizes rows{8, 64}, off{1}, any{kUnknownRank};
  EXPECT_EQ(sizes_of(quantizer(rows)), (std::vector{rows, off, rows, rows, rows, {8}, off}));
  EXPECT_EQ(sizes_of(quantizer({-1, 64}))[5], Sizes{-1});
  EXPECT_EQ(sizes_of(quantizer(any, {1e-6F, std::vector{false, true, false, true}})),
            (std::vector{off, any, off, any, any, off, any}));
  Node open = quantizer(rows);
  open.inputs[2] = {kFloat16, any};
  EXPECT_EQ(sizes_of(open)[5], any);
  const Node int4 = quantizer(rows, {1e-6F, std::vector<bool>(), std::int64_t{29}}, kBFloat16);
  EXPECT_EQ(sizes_of(int4)[0], rows);
  EXPECT_EQ(output_types(int4),
            (std::vector<int>{29, 29, kFloat32, kBFloat16, kBFloat16, kFloat32, kFloat32}));

  const auto refuses = [](const Node& node, const std::string& text) {
    expect_error([&] { infer(node); }, Error::Kind::kValue, text);
  };
  refuses(quantizer(any, {1e-6F, std::vector{true, true}}), "empty or have 4 flags, got 2");
  refuses(quantizer(rows, {1e-6F, std::vector<bool>(), std::int64_t{258}}), "258");
  refuses(quantizer({8, 63}), "gamma");
  Node second = quantizer(rows);
  second.inputs.insert(second.inputs.end(), {{}, second.inputs[2]});
  refuses(second, "smooth_scale2 needs smooth_scale1");
  expect_error([&] { infer(quantizer(rows, {}, 11)); }, Error::Kind::kType,
               "x1 must not have the type number 11");
  expect_error([&] { tile(quantizer({-1, 64}), {}); }, Error::Kind::kValue, "x1");
}

TEST(AscendGraph, BothFormsFuseOnThe910BAnd950Alone) {
  for (const int quantizers : {1, 2}) {
    std::vector<Vertex> graph = fusable_graph(quantizers);
    for (const Chip* chip : ascend::kChips)
      EXPECT_EQ(find_fusion(graph, 5, *chip).has_value(), !chip->is_kirin);
    const std::size_t last = graph.size() - 1;
    // Another reader of y gets y4, and the first quantizer needs no smoothing.
    graph[last].inputs.emplace_back(End{5, 0});
    graph[7].inputs.pop_back();
    const Fusion fusion = find_fusion(graph, 5, ascend::kAscend910B).value_or(Fusion());
    ASSERT_EQ(std::ssize(fusion.replaced), 2 + quantizers);
    EXPECT_EQ(fusion.node.attributes,
              (std::vector<Value>{0.5F, std::vector{true, quantizers == 2, true, true},
                                  std::int64_t{2}}));
    EXPECT_FALSE(fusion.sources[3]);
    for (const auto& [output, input] : {std::pair<std::size_t, std::size_t>{0, 2},
                                        {2, 0},
                                        {3, 2 + 2 * quantizers},
                                        {4, 1},
                                        {5, 3}}) {
      EXPECT_EQ(fusion.readers[output], (std::vector<End>{{last, input}}));
    }
  }
}

TEST(AscendGraph, LookAlikesStay) {
  for (const auto& [name, graph] : look_alikes())
    EXPECT_FALSE(find_fusion(graph, 5, ascend::kAscend910B)) << name;
  EXPECT_TRUE(find_fusion(look_alikes()["a type that the chip lacks"], 5, ascend::kAscend950));
}

}  // namespace
}  // namespace onepass::testing
