#pragma once

// Starts a graph's kernel on the model, as GE would with a node's tiling.

#include "host/node.h"
#include "support/array.h"

namespace onepass::testing {

/// A node that reads these arrays, of which any may be absent.
ascend::graph::Node node_of(std::string_view type, const std::vector<Array>& inputs,
                            const std::vector<ascend::graph::Value>& attributes = {});

/// `outputs` are what the node infers. Gives each one's bytes, or none if no core wrote it.
std::vector<std::vector<std::byte>> launch_node(
    const ascend::graph::Signature& signature, const ascend::graph::Tiling& tiling,
    const ascend::Chip& chip, const std::vector<Array>& inputs,
    const std::vector<ascend::graph::Description>& outputs);

/// Those bytes as arrays of the library's types, where an output that is off is absent.
std::vector<Array> as_arrays(const std::vector<std::vector<std::byte>>& outputs,
                             const std::vector<TensorType>& types);

}  // namespace onepass::testing
