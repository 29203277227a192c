#pragma once

// Moves attributes between GE's operators and plain data.

#include <optional>
#include <stdexcept>

#include "graph/gnode.h"
#include "graph/operator.h"
#include "host/signatures.h"

namespace onepass::ascend::graph {

inline void set_attribute(ge::Operator& op, const char* name, const Value& value) {
  std::visit(
      [&]<class T>(const T& typed) {
        if constexpr (std::is_same_v<T, std::string>) {
          op.SetAttr(name, typed.c_str());
        } else {
          op.SetAttr(name, typed);
        }
      },
      value);
}

/// It has the type of the attribute's usual value.
inline std::optional<Value> attribute_of(ge::GNode node, const Attribute& attribute) {
  if (!node.HasAttr(attribute.name)) return {};
  return std::visit(
      [&]<class T>(const T& /*usual*/) -> std::optional<Value> {
        std::conditional_t<std::is_same_v<T, std::string>, ge::AscendString, T> found{};
        if (node.GetAttr(attribute.name, found) != ge::GRAPH_SUCCESS) {
          throw std::invalid_argument(std::string(attribute.name) + " has an unexpected type");
        }
        if constexpr (std::is_same_v<T, std::string>) {
          return std::string(found.GetString());
        } else {
          return found;
        }
      },
      attribute.usual);
}

}  // namespace onepass::ascend::graph
