// The fusion pass, on GE's graphs.

#include "base/checker.h"
#include "engine.h"
#include "ge/op_graph/attributes.h"
#include "graph/operator_factory.h"
#include "graph_cases.h"
#include "register/custom_pass_helper.h"

namespace onepass::testing {
namespace {

using namespace ascend::graph;  // NOLINT(google-build-using-namespace)

/// Each node is named by its place. The last vertex gives the graph's outputs.
ge::GraphPtr build(const std::vector<Vertex>& vertices) {
  auto graph = std::make_shared<ge::Graph>("graph");
  graph->SetValid();
  std::vector<ge::GNode> nodes;
  for (const Vertex& vertex : std::span(vertices).first(vertices.size() - 1)) {
    ge::Operator op =
        ge::OperatorFactory::CreateOperator(join(nodes.size()).c_str(), vertex.type.c_str());
    for (const auto& [name, value] : vertex.attributes) set_attribute(op, name.c_str(), value);
    ge::GNode& node = nodes.emplace_back(graph->AddNodeByOp(op));
    int port = 0;
    for (const Description& output : vertex.outputs)
      node.UpdateOutputDesc(port++, tensor_of(output));
  }
  std::vector<std::pair<ge::GNode, std::int32_t>> outputs;
  for (std::size_t place = 0; place < vertices.size(); ++place) {
    int port = -1;
    for (const auto& source : vertices[place].inputs) {
      ++port;
      if (!source) continue;
      const auto output = static_cast<int>(source->port);
      if (place == nodes.size()) {
        outputs.emplace_back(nodes[source->vertex], output);
        continue;
      }
      graph->AddDataEdge(nodes[source->vertex], output, nodes[place], port);
      nodes[place].UpdateInputDesc(port, tensor_of(vertices[source->vertex].outputs[source->port]));
    }
  }
  EXPECT_EQ(graph->SetOutputs(outputs), ge::GRAPH_SUCCESS);
  nodes = graph->GetDirectNode();
  for (std::size_t place = 0; place < vertices.size(); ++place) {
    for (const std::size_t source : vertices[place].after) {
      graph->AddControlEdge(nodes[source], nodes.at(place));
    }
  }
  return graph;
}

/// Each edge, as "name:port>type:port".
std::multiset<std::string> edges_of(const ge::Graph& graph) {
  std::multiset<std::string> edges;
  for (const ge::GNode& node : graph.GetDirectNode()) {
    ge::AscendString name, type;
    node.GetName(name);
    for (int port = 0; std::cmp_less(port, node.GetOutputsSize()); ++port) {
      for (const auto& [reader, input] : node.GetOutDataNodesAndPortIndexs(port)) {
        reader->GetType(type);
        edges.insert(join(name.GetString(), ":", port, ">",
                          type == kQuantizer ? "fused" : type.GetString(), ":", input));
      }
    }
    for (std::size_t count = node.GetOutControlNodes().size(); count > 0; --count) {
      edges.insert(join(name.GetString(), " first"));
    }
  }
  return edges;
}

/// Returns whether the pass changed the graph.
bool run_pass(ge::GraphPtr& graph) {
  const auto before = edges_of(*graph);
  ge::CustomPassContext context;
  EXPECT_EQ(
      ge::CustomPassHelper::Instance().Run(graph, context, ge::CustomPassStage::kAfterInferShape),
      ge::SUCCESS);
  return edges_of(*graph) != before;
}

TEST(FusionOnGe, BothFormsBecomeOneNodeWhoseShapesAreInferred) {
  for (const char* model : kModels) {
    for (const int quantizers : {1, 2}) {
      SCOPED_TRACE(join(model, " ", quantizers));
      select_model(model);
      ge::GraphPtr graph = build(fusable_graph(quantizers));
      const bool is_kirin = ascend::chip_named(model)->is_kirin;
      ASSERT_EQ(run_pass(graph), !is_kirin);
      if (is_kirin) continue;
      std::multiset<std::string> expected{"0:0>fused:0", "1:0>fused:1", "2:0>fused:2",
                                          "3:0>fused:3"};
      if (quantizers == 2) expected.insert("4:0>fused:4");
      const std::array outputs{2, 4, 0, 5, 1, 6};
      for (int input = 0; input < 2 + 2 * quantizers; ++input) {
        expected.insert(join("5_onepass:", outputs.at(input), ">NetOutput:", input));
      }
      EXPECT_EQ(edges_of(*graph), expected);
      EXPECT_EQ(graph->GetDirectNode().size(), 7);

      ge::Operator fused;
      ASSERT_EQ(graph->FindOpByName("5_onepass", fused), ge::GRAPH_SUCCESS);
      float epsilon = 0;
      fused.GetAttr("epsilon", epsilon);
      EXPECT_EQ(epsilon, 0.5F);
      const Sizes rows{4, 1, 8}, off{1};
      const bool both = quantizers == 2;
      const std::vector<Description> types{{2, rows},
                                           {2, both ? rows : off},
                                           {kFloat32, rows},
                                           {kFloat16, off},
                                           {kFloat16, rows},
                                           {kFloat32, {4, 1}},
                                           {kFloat32, both ? Sizes{4, 1} : off}};
      EXPECT_EQ(description_of(fused.GetOutputDesc(5)), types[5]);
      EXPECT_EQ(infer_on_ge(fused), types);
    }
  }
}

TEST(FusionOnGe, OneFusionFeedsTheNext) {
  select_model(kModels[0]);
  std::vector<Vertex> vertices = fusable_graph(1);
  vertices.insert(vertices.end() - 1, {vertices[5], vertices[6], vertices[7]});
  vertices[8].inputs[0] = End{5, 2};
  vertices[9].inputs[0] = vertices[10].inputs[0] = End{8, 0};
  vertices.back().inputs.emplace_back(End{10, 0});
  ge::GraphPtr graph = build(vertices);
  ASSERT_TRUE(run_pass(graph));
  EXPECT_TRUE(edges_of(*graph).contains("5_onepass:4>fused:0"));
  EXPECT_EQ(graph->GetDirectNode().size(), 8);
}

TEST(FusionOnGe, LookAlikesStay) {
  select_model(kModels[0]);
  for (const auto& [name, vertices] : look_alikes()) {
    ge::GraphPtr graph = build(vertices);
    EXPECT_FALSE(run_pass(graph)) << name;
  }
}

}  // namespace
}  // namespace onepass::testing
