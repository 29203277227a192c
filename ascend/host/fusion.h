#pragma once

// Finds AddRmsNorm + Cast + one or two DynamicQuants in a graph of plain data.

#include <map>
#include <span>

#include "host/node.h"

namespace onepass::ascend::graph {

/// An output of a vertex, or an input.
struct End {
  std::size_t vertex;
  std::size_t port;

  friend bool operator==(const End&, const End&) = default;
};

/// A node of any type. The graph's outputs are the inputs of one.
struct Vertex {
  std::string type;
  std::vector<std::optional<End>> inputs;
  std::vector<Description> outputs;
  /// Those of read_attributes() that it has.
  std::map<std::string, Value, std::less<>> attributes{};
  std::vector<std::size_t> after{};  ///< the sources of its control edges
};

/// What the match depends on, each with the value that it has where it is left out.
const std::vector<Attribute>& read_attributes();

struct Fusion {
  std::vector<std::size_t> replaced;
  Node node;
  std::vector<std::optional<End>> sources;  ///< of the node's inputs
  /// The inputs of other vertices that each of its outputs goes to.
  std::vector<std::vector<End>> readers;
};

/// The match that starts at a vertex, if there is one and the chip gains by it.
std::optional<Fusion> find_fusion(std::span<const Vertex> graph, std::size_t start,
                                  const Chip& chip);

}  // namespace onepass::ascend::graph
