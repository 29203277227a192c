#include "host/fusion.h"

#include <set>

#include "onepass/error.h"

namespace onepass::ascend::graph {
namespace {

// The outputs of CANN's AddRmsNorm.
constexpr std::size_t kY = 0;
constexpr std::size_t kRstd = 1;
constexpr std::size_t kSum = 2;

const Value& attribute(const Vertex& vertex, std::string_view name) {
  const auto own = vertex.attributes.find(name);
  if (own != vertex.attributes.end()) return own->second;
  return std::ranges::find(read_attributes(), name, &Attribute::name)->usual;
}

std::optional<End> input_of(const Vertex& vertex, std::size_t port) {
  return port < vertex.inputs.size() ? vertex.inputs[port] : std::nullopt;
}

class Matcher {
 public:
  explicit Matcher(std::span<const Vertex> graph) : graph_(graph) {}

  std::vector<End> readers(End output) const {
    std::vector<End> found;
    for (std::size_t vertex = 0; vertex < graph_.size(); ++vertex) {
      for (std::size_t port = 0; port < graph_[vertex].inputs.size(); ++port) {
        if (graph_[vertex].inputs[port] == output) found.push_back({vertex, port});
      }
    }
    return found;
  }

  std::optional<Description> describe(const std::optional<End>& output) const {
    if (!output) return {};
    return graph_[output->vertex].outputs.at(output->port);
  }

  /// Whether a value is computed from a vertex's results.
  bool follows(const std::optional<End>& value, std::size_t first) const {
    std::set<std::size_t> seen;
    std::vector<std::size_t> pending;
    if (value) pending.push_back(value->vertex);
    while (!pending.empty()) {
      const std::size_t vertex = pending.back();
      pending.pop_back();
      if (!seen.insert(vertex).second) continue;
      for (const auto& input : graph_[vertex].inputs) {
        if (input) pending.push_back(input->vertex);
      }
      pending.insert(pending.end(), graph_[vertex].after.begin(), graph_[vertex].after.end());
    }
    return seen.contains(first);
  }

  bool has_control_edges(std::size_t vertex) const {
    return !graph_[vertex].after.empty() || std::ranges::any_of(graph_, [&](const Vertex& other) {
      return std::ranges::count(other.after, vertex) > 0;
    });
  }

 private:
  std::span<const Vertex> graph_;
};

/// With one symmetric scale for each row, and no experts.
bool is_plain_quantizer(const Vertex& vertex) {
  return vertex.type == "DynamicQuant" && !input_of(vertex, 2) && vertex.outputs.size() == 2 &&
         attribute(vertex, "is_symmetrical") == Value(true) &&
         attribute(vertex, "quant_mode") == Value("pertoken");
}

/// Whether the chip has the node, with one 16-bit type and a norm of the last axis alone.
bool is_allowed(const Node& node, const Chip& chip) {
  const Description x = node.inputs[0].value_or(Description());
  const auto is_alike = [&](const auto& input) { return !input || input->type == x.type; };
  const Sizes gamma = node.inputs[2].value_or(Description()).sizes;
  if (x.type == kFloat32 || !node.inputs[1] || !std::ranges::all_of(node.inputs, is_alike) ||
      gamma.size() != 1 || gamma[0] == kUnknownRank) {
    return false;
  }
  try {
    return chip.writes(static_cast<QuantType>(infer(node)[0].type));
  } catch (const Error&) {
    return false;  // Its shapes or attributes are not the operator's.
  }
}

}  // namespace

const std::vector<Attribute>& read_attributes() {
  static const std::vector<Attribute> all{{"epsilon", 1e-6F},
                                          {"dst_type", std::int64_t{2}},
                                          {"is_symmetrical", true},
                                          {"quant_mode", std::string("pertoken")}};
  return all;
}

std::optional<Fusion> find_fusion(std::span<const Vertex> graph, std::size_t start,
                                  const Chip& chip) {
  const Vertex& norm = graph[start];
  const Matcher matcher(graph);
  if (chip.is_kirin || norm.type != "AddRmsNorm" || !matcher.readers({start, kRstd}).empty())
    return {};
  std::optional<std::size_t> cast;
  std::vector<std::size_t> quantizers;
  std::vector<End> others;
  for (const End reader : matcher.readers({start, kY})) {
    const Vertex& vertex = graph[reader.vertex];
    if (!cast && vertex.type == "Cast" &&
        attribute(vertex, "dst_type") == Value(std::int64_t{kFloat32})) {
      cast = reader.vertex;
    } else if (reader.port == 0 && is_plain_quantizer(vertex)) {
      quantizers.push_back(reader.vertex);
    } else {
      others.push_back(reader);
    }
  }
  if (!cast || quantizers.empty() || quantizers.size() > 2) return {};
  const Value& type = attribute(graph[quantizers[0]], "dst_type");
  if (attribute(graph[quantizers.back()], "dst_type") != type) return {};

  const std::vector<bool> mask{true, quantizers.size() == 2, true, !others.empty()};
  Fusion fusion{
      {start, *cast},
      {signature_of("OnepassAddRmsNormDynamicQuant"), {}, {attribute(norm, "epsilon"), mask, type}},
      {input_of(norm, 0), input_of(norm, 1), input_of(norm, 2)},
      {{}, {}, matcher.readers({*cast, 0}), others, matcher.readers({start, kSum}), {}, {}}};
  for (std::size_t branch = 0; branch < quantizers.size(); ++branch) {
    const std::size_t vertex = fusion.replaced.emplace_back(quantizers[branch]);
    // The node cannot read its own results.
    if (matcher.follows(fusion.sources.emplace_back(input_of(graph[vertex], 1)), start)) return {};
    fusion.readers[branch] = matcher.readers({vertex, 0});
    fusion.readers[5 + branch] = matcher.readers({vertex, 1});
  }
  for (const auto& source : fusion.sources) fusion.node.inputs.push_back(matcher.describe(source));
  const auto is_tied = [&](std::size_t vertex) { return matcher.has_control_edges(vertex); };
  if (std::ranges::any_of(fusion.replaced, is_tied) || !is_allowed(fusion.node, chip)) return {};
  return fusion;
}

}  // namespace onepass::ascend::graph
