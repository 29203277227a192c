#pragma once

// Drives GE's host side as its compiler does, without a device.

#include <optional>

#include "graph/graph.h"
#include "graph/operator.h"
#include "host/node.h"

namespace onepass::testing {

/// A model of each chip, as GE's platform files name them.
inline constexpr std::array kModels{"Ascend910B3", "Ascend950PR_9579", "KirinX90", "Kirin9030"};

/// Loads the operators into GE, and makes it compile for a model.
void select_model(const char* model);

ge::TensorDesc tensor_of(const ascend::graph::Description& description);
ascend::graph::Description description_of(const ge::TensorDesc& tensor);

/// Has GE create the node by its type's name.
ge::Operator create(const ascend::graph::Node& node);

/// Nothing if GE's inference fails.
std::optional<std::vector<ascend::graph::Description>> infer_on_ge(ge::Operator op);

/// Calls the tiling function that GE has for the node, for the selected model.
std::optional<ascend::graph::Tiling> tile_on_ge(const ascend::graph::Node& node);

}  // namespace onepass::testing
