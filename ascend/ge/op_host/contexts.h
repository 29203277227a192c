#pragma once

// Reads a node from the contexts that GE gives to inference and tiling.

#include <cstdio>

#include "base/checker.h"
#include "host/node.h"
#include "register/op_impl_registry.h"

namespace onepass::ascend::graph {

inline Sizes sizes_of(const gert::Shape& shape) {
  Sizes sizes(shape.GetDimNum());
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) sizes[axis] = shape.GetDim(axis);
  return sizes;
}

template <class T>
std::optional<Value> attribute_at(const gert::RuntimeAttrs& all, std::size_t index) {
  if constexpr (std::is_same_v<T, std::string>) {
    if (const char* const text = all.GetStr(index)) return std::string(text);
  } else if constexpr (std::is_same_v<T, std::vector<bool>>) {
    if (const auto* const list = all.GetAttrPointer<gert::TypedContinuousVector<bool>>(index)) {
      return T(list->GetData(), list->GetData() + list->GetSize());
    }
  } else if (const T* const value = all.GetAttrPointer<T>(index)) {
    return *value;
  }
  return {};
}

/// Calls body(node), and reports an error with the node's name. sizes(index) gives an input's.
template <class SizesAt, class Body>
ge::graphStatus with_node(const gert::ExtendedKernelContext& context, const SizesAt& sizes,
                          const Body& body) {
  try {
    Node node{signature_of(context.GetNodeType()), {}};
    const Checker check(node.signature->type);
    for (const Port& port : node.signature->inputs) {
      const std::size_t index = node.inputs.size();
      const auto* const input = context.GetOptionalInputDesc(index);
      if (input == nullptr && !port.is_optional) check.bad_value(port.name, " must be given");
      node.inputs.push_back(input == nullptr
                                ? std::nullopt
                                : std::optional(Description{input->GetDataType(), sizes(index)}));
    }
    for (const Attribute& attribute : node.signature->attributes) {
      const auto read = [&]<class T>(const T& /*usual*/) {
        return attribute_at<T>(*context.GetAttrs(), node.attributes.size());
      };
      const std::optional<Value> value = std::visit(read, attribute.usual);
      if (!value) check.bad_value(attribute.name, " must be given");
      node.attributes.push_back(*value);
    }
    body(node);
    return ge::GRAPH_SUCCESS;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "onepass: node %s: %s\n", context.GetNodeName(), error.what());
    return ge::GRAPH_FAILED;
  }
}

}  // namespace onepass::ascend::graph
