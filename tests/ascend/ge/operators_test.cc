// Prototypes, definitions, inference and tiling, on GE.

#include <set>

#include "base/checker.h"
#include "engine.h"
#include "ge/op_graph/attributes.h"
#include "graph_cases.h"

namespace onepass::testing {
namespace {

using namespace ascend::graph;  // NOLINT(google-build-using-namespace)

class OnGe : public ::testing::Test {
 protected:
  OnGe() { select_model(kModels[0]); }
};

/// What a failure prints.
template <class Call>
std::string complaint(const Call& call) {
  ::testing::internal::CaptureStderr();
  EXPECT_FALSE(call());
  return ::testing::internal::GetCapturedStderr();
}

TEST_F(OnGe, PrototypesHaveTheSignaturesPortsAndDefaults) {
  for (const Signature& signature : signatures()) {
    SCOPED_TRACE(signature.type);
    ge::Graph graph("graph");
    graph.SetValid();
    ge::GNode node = graph.AddNodeByOp(create({&signature, {}}));
    std::int32_t place = 0, found = -1;
    for (const Port& port : signature.inputs) {
      node.GetInputIndexByName(port.name, found);
      EXPECT_EQ(found, place++) << port.name;
    }
    place = 0;
    for (const Port& port : signature.outputs) {
      node.GetOutputIndexByName(port.name, found);
      EXPECT_EQ(found, place++) << port.name;
    }
    for (const Attribute& attribute : signature.attributes) {
      if (attribute.is_required) continue;
      EXPECT_EQ(attribute_of(node, attribute), attribute.usual) << attribute.name;
    }
  }
}

TEST_F(OnGe, EachTilingDrivesItsKernelToTheFloat64Result) {
  for (const char* model : kModels) {
    select_model(model);
    const ascend::Chip& chip = *ascend::chip_named(model);
    std::set<int> keys;
    for (const auto& [node, expected] : node_cases(chip)) {
      SCOPED_TRACE(join(model, " ", node.signature->type));
      const auto outputs = infer_on_ge(create(node)).value_or(std::vector<Description>());
      ASSERT_EQ(outputs, infer(node));
      const Tiling tiling = tile_on_ge(node).value_or(Tiling());
      ASSERT_GE(tiling.cores, 1);
      EXPECT_LE(tiling.cores, chip.cores);
      if (node.signature->type == kQuantizer) keys.insert(tiling.key);
      expected.check(
          as_arrays(launch_node(*node.signature, tiling, chip, expected.call.inputs, outputs),
                    expected.call.outputs));
    }
    EXPECT_EQ(keys, (std::set{0, 1, 2, 3}));
  }
}

TEST_F(OnGe, TilingUsesTheModelsCores) {
  for (const auto& [model, cores] : {std::pair{"Ascend910B1", 48},
                                     {"Ascend910B3", 40},
                                     {"Ascend950PR_9579", 56},
                                     {"Kirin9030", 1}}) {
    select_model(model);
    EXPECT_EQ(tile_on_ge(quantizer({100000, 64})).value_or(Tiling()).cores, cores) << model;
  }
}

TEST_F(OnGe, EachOperatorInfersUnknownSizesAndRanks) {
  for (const NodeCase& each : node_cases(ascend::kAscend910B)) {
    Node node = each.node;
    SCOPED_TRACE(node.signature->type);
    Description x = node.inputs[0].value_or(Description());
    x.sizes[0] = -1;
    for (const Sizes& sizes : {x.sizes, Sizes{kUnknownRank}}) {
      node.inputs[0] = {x.type, sizes};
      if (node.signature->type == kQuantizer) node.inputs[1] = node.inputs[0];
      EXPECT_EQ(infer_on_ge(create(node)), infer(node));
    }
  }
  const Sizes any{kUnknownRank}, off{1};
  const Node masked = quantizer(any, {1e-6F, std::vector{false, true, false, true}});
  EXPECT_EQ(infer_on_ge(create(masked)), (std::vector<Description>{{2, off},
                                                                   {2, any},
                                                                   {kFloat32, off},
                                                                   {kFloat16, any},
                                                                   {kFloat16, any},
                                                                   {kFloat32, off},
                                                                   {kFloat32, any}}));
}

TEST_F(OnGe, BadNodesFailWithTheCause) {
  const auto inferring = [](const Node& node) {
    return complaint([&] { return infer_on_ge(create(node)); });
  };
  const auto tiling = [](const char* model, const Node& node) {
    select_model(model);
    return complaint([&] { return tile_on_ge(node); });
  };
  Node second = quantizer({8, 64});
  second.inputs.insert(second.inputs.end(), {{}, second.inputs[2]});
  for (const auto& [printed, cause] :
       {std::pair{inferring(quantizer({8, 64}, {1e-6F, std::vector{true, true}})),
                  "4 flags, got 2"},
        {inferring(second), "smooth_scale2 needs smooth_scale1"},
        {inferring(quantizer({8, 63})), "gamma"},
        {tiling("KirinX90", quantizer({8, 64}, {}, kBFloat16)), "float16 on the kirinx90"},
        {tiling("Ascend910B3", quantizer({8, 64}, {1e-6F, std::vector<bool>(), std::int64_t{36}})),
         "int8 or int4 on the ascend910b"},
        {tiling("Ascend310P3", quantizer({8, 64})), "no kernel for the chip Ascend310P"}}) {
    EXPECT_NE(printed.find(cause), std::string::npos) << printed;
  }
}

}  // namespace
}  // namespace onepass::testing
