// Stands in for GE's session, which needs a device. It runs a graph of one of our nodes, with GE's
// own inference and tiling, on the host model.

#include <algorithm>

#include "engine.h"
#include "ge/ge_api.h"
#include "ge/op_graph/attributes.h"
#include "graph_launch.h"

namespace ge {
namespace {

using namespace onepass::ascend::graph;  // NOLINT(google-build-using-namespace)
namespace testing = onepass::testing;

std::map<std::uint32_t, Graph>& graphs() {
  static std::map<std::uint32_t, Graph> added;
  return added;
}

const Signature* signature_for(const GNode& node) {
  AscendString type;
  node.GetType(type);
  return signature_of(type.GetString());
}

}  // namespace

Status GEInitialize(const std::map<AscendString, AscendString>& /*options*/) {
  testing::select_model(testing::kModels[0]);
  return SUCCESS;
}

Status GEFinalize() { return SUCCESS; }

AscendString GEGetErrorMsgV2() { return "the model's session failed"; }

Session::Session(const std::map<AscendString, AscendString>& /*options*/) {}

Session::~Session() { graphs().clear(); }

// NOLINTBEGIN(readability-convert-member-functions-to-static)
Status Session::AddGraph(std::uint32_t graph_id, const Graph& graph) {
  return graphs().emplace(graph_id, graph).second ? SUCCESS : FAILED;
}

Status Session::RunGraph(std::uint32_t graph_id, const std::vector<Tensor>& inputs,
                         std::vector<Tensor>& outputs) {
  const std::vector<GNode> nodes = graphs().at(graph_id).GetDirectNode();
  if (std::ranges::count_if(nodes, signature_for) != 1) return FAILED;
  const GNode ours = *std::ranges::find_if(nodes, signature_for);
  const Signature& signature = *signature_for(ours);
  std::vector<testing::Array> arrays(signature.inputs.size());
  for (std::size_t port = 0; port < arrays.size(); ++port) {
    const GNodePtr data = ours.GetInDataNodesAndPortIndexs(static_cast<int>(port)).first;
    if (!data) continue;
    std::int64_t index = 0;
    data->GetAttr("index", index);
    const Tensor& given = inputs.at(static_cast<std::size_t>(index));
    const Description type = testing::description_of(given.GetTensorDesc());
    const auto* const known =
        std::ranges::find(kTypes, type.type, &std::pair<Type, onepass::DType>::first);
    arrays[port] = testing::Array({known->second, onepass::Shape(type.sizes)});
    const auto bytes = std::as_bytes(std::span(given.GetData(), given.GetSize()));
    arrays[port].bytes().assign(bytes.begin(), bytes.end());
  }
  auto node = testing::node_of(signature.type, arrays);
  for (const Attribute& attribute : signature.attributes) {
    node.attributes.push_back(attribute_of(ours, attribute).value_or(attribute.usual));
  }
  const auto types = testing::infer_on_ge(testing::create(node));
  const auto tiling = testing::tile_on_ge(node);
  if (!types || !tiling) return FAILED;
  const auto results =
      testing::launch_node(signature, *tiling, onepass::ascend::kAscend910B, arrays, *types);
  for (std::size_t port = 0; port < results.size(); ++port) {
    for (const auto& [reader, input] : ours.GetOutDataNodesAndPortIndexs(static_cast<int>(port))) {
      const auto place = static_cast<std::size_t>(input);
      outputs.resize(std::max(outputs.size(), place + 1));
      outputs[place] =
          Tensor(testing::tensor_of((*types)[port]),
                 reinterpret_cast<const std::uint8_t*>(results[port].data()), results[port].size());
    }
  }
  return SUCCESS;
}
// NOLINTEND(readability-convert-member-functions-to-static)

}  // namespace ge
