#pragma once

// Inference and tiling for a node of a graph, in plain data. Each function throws an Error that
// names what is wrong.

#include <cstddef>
#include <optional>

#include "host/operators.h"
#include "host/signatures.h"

namespace onepass::ascend::graph {

/// -1 is an unknown size, and {-2} an unknown rank.
using Sizes = std::vector<std::int64_t>;
inline constexpr std::int64_t kUnknownRank = -2;

struct Description {
  int type = kFloat32;
  Sizes sizes{};

  friend bool operator==(const Description&, const Description&) = default;
};

/// Its inputs and attributes are in the signature's order. Those left off the end are absent, or
/// have their usual values.
struct Node {
  const Signature* signature;
  std::vector<std::optional<Description>> inputs;
  std::vector<Value> attributes{};
};

/// They need no shapes.
std::vector<int> output_types(const Node& node);

/// An output that is off has one element.
std::vector<Description> infer(const Node& node);

struct Tiling {
  int key;    ///< a kernel::Key
  int cores;  ///< at least 1
  std::size_t workspace_bytes;
  std::vector<std::byte> data;
};

/// All sizes must be known.
Tiling tile(const Node& node, Device device);

}  // namespace onepass::ascend::graph
