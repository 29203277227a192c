#pragma once

// The nodes of the domain ai.onepass. Names and defaults are a stored format: add, never change.

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "schema/table.h"

namespace onepass::ort {

class Call;

using Names = std::vector<std::string_view>;
using AttributeValue = std::variant<std::int64_t, float, std::string>;

struct Attribute {
  std::string_view name;
  AttributeValue value;  ///< in a schema, the default
};

struct Schema {
  std::string name;
  Names inputs;
  Names outputs;
  std::vector<Attribute> attributes;
  /// Infers the outputs' types, and runs if the call has data.
  void (*function)(Call&);
  /// Otherwise each output has the leading axes of the rows that the node reads.
  bool moves_axes = false;
  /// Null for a layer.
  const table::Operator* op = nullptr;
};

// The nodes that keep packed weights. Every other operator's is derived from the table.
std::vector<Schema> layer_schemas();
std::vector<Schema> linear_schemas();

}  // namespace onepass::ort
