#pragma once

// The nodes of the domain ai.onepass. Names and defaults are a stored format: add, never change.

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace onepass::ort {

class Call;

using Names = std::vector<std::string_view>;
using AttributeValue = std::variant<std::int64_t, float, std::string>;

struct Attribute {
  const char* name;
  AttributeValue value;  ///< in a schema, the default
};

struct Schema {
  const char* name;
  Names inputs;
  Names outputs;
  std::vector<Attribute> attributes;
  /// Infers the outputs' types, and runs if the call has data.
  void (*function)(Call&);
  /// Otherwise each output has the leading axes of the rows that the node reads.
  bool moves_axes = false;
};

std::vector<Schema> row_schemas();
std::vector<Schema> layer_schemas();
std::vector<Schema> linear_schemas();

}  // namespace onepass::ort
