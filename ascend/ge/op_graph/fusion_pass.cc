// The pass describes GE's graph for host/fusion.h, and makes the edits that it finds.

#include <stdexcept>

#include "ge/op_graph/attributes.h"
#include "graph/operator_factory.h"
#include "host/fusion.h"
#include "platform/platform_info.h"
#include "register/register_custom_pass.h"

namespace onepass::ascend::graph {
namespace {

void check(ge::graphStatus status, const char* what) {
  if (status != ge::GRAPH_SUCCESS) throw std::runtime_error(std::string("GE failed to ") + what);
}

std::string name_of(const ge::GNode& node) {
  ge::AscendString name;
  check(node.GetName(name), "name a node");
  return name.GetString();
}

std::string type_of(const ge::GNode& node) {
  ge::AscendString type;
  check(node.GetType(type), "tell a node's type");
  return type.GetString();
}

int port_of(std::size_t port) { return static_cast<int>(port); }

std::vector<Vertex> describe(const std::vector<ge::GNode>& nodes) {
  std::map<std::string, std::size_t> places;
  for (const ge::GNode& node : nodes) {
    if (!places.emplace(name_of(node), places.size()).second) {
      throw std::invalid_argument("two nodes are named " + name_of(node));
    }
  }
  std::vector<Vertex> vertices(nodes.size());
  for (std::size_t place = 0; place < nodes.size(); ++place) {
    const ge::GNode& node = nodes[place];
    Vertex& vertex = vertices[place];
    vertex.type = type_of(node);
    for (std::size_t port = 0; port < node.GetOutputsSize(); ++port) {
      ge::TensorDesc output;
      check(node.GetOutputDesc(port_of(port), output), "describe an output");
      vertex.outputs.push_back({output.GetDataType(), output.GetShape().GetDims()});
      // Edges are read from their sources, as GE's count of inputs leaves out the absent ones.
      for (const auto& [reader, input] : node.GetOutDataNodesAndPortIndexs(port_of(port))) {
        auto& inputs = vertices[places.at(name_of(*reader))].inputs;
        const auto index = static_cast<std::size_t>(input);
        inputs.resize(std::max(inputs.size(), index + 1));
        inputs[index] = End{place, port};
      }
    }
    for (const ge::GNodePtr& source : node.GetInControlNodes())
      vertex.after.push_back(places.at(name_of(*source)));
    const bool is_read =
        vertex.type == "AddRmsNorm" || vertex.type == "Cast" || vertex.type == "DynamicQuant";
    for (const Attribute& attribute : read_attributes()) {
      if (auto value = is_read ? attribute_of(node, attribute) : std::nullopt)
        vertex.attributes.emplace(attribute.name, *value);
    }
  }
  return vertices;
}

ge::TensorDesc tensor_of(const Description& description) {
  ge::TensorDesc tensor(ge::Shape(description.sizes), ge::FORMAT_ND,
                        static_cast<ge::DataType>(description.type));
  tensor.SetOriginShape(ge::Shape(description.sizes));
  tensor.SetOriginFormat(ge::FORMAT_ND);
  return tensor;
}

void apply(const Fusion& fusion, ge::Graph& graph, std::vector<ge::GNode>& nodes) {
  const Signature& signature = *fusion.node.signature;
  const std::string name = name_of(nodes[fusion.replaced[0]]) + "_onepass";
  ge::Operator op =
      ge::OperatorFactory::CreateOperator(name.c_str(), std::string(signature.type).c_str());
  if (op.IsEmpty()) throw std::runtime_error("the package's prototypes are not loaded");
  for (std::size_t index = 0; index < signature.attributes.size(); ++index) {
    set_attribute(op, signature.attributes[index].name, fusion.node.attributes[index]);
  }
  for (std::size_t port = 0; port < fusion.sources.size(); ++port) {
    if (const auto& input = fusion.node.inputs[port]) {
      check(op.UpdateInputDesc(signature.inputs[port].name, tensor_of(*input)),
            "describe an input");
    }
  }
  const std::vector<Description> outputs = infer(fusion.node);
  for (std::size_t port = 0; port < outputs.size(); ++port) {
    check(op.UpdateOutputDesc(signature.outputs[port].name, tensor_of(outputs[port])),
          "describe an output");
  }
  ge::GNode fused = graph.AddNodeByOp(op);
  for (std::size_t port = 0; port < fusion.sources.size(); ++port) {
    if (const auto& source = fusion.sources[port]) {
      check(graph.AddDataEdge(nodes[source->vertex], port_of(source->port), fused, port_of(port)),
            "add an edge");
    }
  }
  for (const std::size_t vertex : fusion.replaced)
    check(graph.RemoveNode(nodes[vertex]), "remove a node");
  for (std::size_t port = 0; port < outputs.size(); ++port) {
    for (const End reader : fusion.readers[port]) {
      check(graph.AddDataEdge(fused, port_of(port), nodes[reader.vertex], port_of(reader.port)),
            "add an edge");
    }
  }
}

void fuse_all(ge::Graph& graph, const Chip& chip) {
  std::vector<std::string> norms;
  for (const ge::GNode& node : graph.GetDirectNode()) {
    if (type_of(node) == "AddRmsNorm") norms.push_back(name_of(node));
  }
  for (const std::string& name : norms) {
    // One fusion changes the edges of the next.
    std::vector<ge::GNode> nodes = graph.GetDirectNode();
    const auto start =
        static_cast<std::size_t>(std::ranges::find(nodes, name, name_of) - nodes.begin());
    if (const auto fusion = find_fusion(describe(nodes), start, chip)) apply(*fusion, graph, nodes);
  }
}

ge::Status run(ge::GraphPtr& graph, ge::CustomPassContext& context) {
  try {
    fe::PlatformInfo platform;
    fe::OptionalInfo options;
    check(fe::PlatformInfoManager::Instance().GetPlatformInfoWithOutSocVersion(platform, options),
          "name the chip");
    if (const Chip* const chip = chip_named(platform.str_info.short_soc_version)) {
      fuse_all(*graph, *chip);
      for (const ge::GraphPtr& inner : graph->GetAllSubgraphs()) fuse_all(*inner, *chip);
    }
    return ge::SUCCESS;
  } catch (const std::exception& error) {
    context.SetErrorMessage(error.what());
    return ge::FAILED;
  }
}

REGISTER_CUSTOM_PASS("OnepassAddRmsNormDynamicQuantFusion")
    .CustomPassFn(run)
    .Stage(ge::CustomPassStage::kAfterInferShape);

}  // namespace
}  // namespace onepass::ascend::graph
