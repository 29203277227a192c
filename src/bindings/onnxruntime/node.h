#pragma once

// One node of a graph: its attributes, and what each of its inputs and outputs is.
//
// ONNX Runtime's shape inference of custom operators crashes on a gap among the inputs, and does
// not tell how many outputs there are. So a node lists the inputs that it has and all its outputs,
// and two attributes name those inputs and the outputs that are on.

#include <algorithm>
#include <cstddef>
#include <optional>
#include <string_view>
#include <vector>

#include "base/checker.h"
#include "base/function_ref.h"
#include "bindings/onnxruntime/schema.h"

namespace onepass::ort {

class Node {
 public:
  /// Sets its second argument to the attribute of that name, if there is one.
  using Reader = FunctionRef<const char*, std::optional<AttributeValue>&>;

  Node(const Schema& schema, Reader read, std::size_t inputs);

  const Schema& schema() const { return schema_; }
  const Checker& check() const { return check_; }

  /// The position among the node's own, or -1.
  int input(std::string_view name) const { return position(inputs_, name); }
  int output(std::string_view name) const { return position(schema_.outputs, name); }
  bool is_on(std::string_view name) const { return position(outputs_, name) >= 0; }

  bool has(std::string_view attribute) const {
    return std::ranges::find(attributes_, attribute, &Attribute::name) != attributes_.end();
  }
  const std::vector<Attribute>& attributes() const { return attributes_; }

  template <class T>
  const T& attribute(std::string_view name) const {
    return std::get<T>(value_of(name));
  }

 private:
  static int position(const Names& names, std::string_view name);
  const AttributeValue& value_of(std::string_view name) const;
  AttributeValue read_as(Reader read, const Attribute& attribute) const;
  /// Without the attribute, a node has the first `unnamed` of those that are known.
  Names read_names(Reader read, const char* attribute, const Names& known,
                   std::size_t unnamed) const;

  const Schema& schema_;
  Checker check_;
  std::vector<Attribute> attributes_;
  Names inputs_;
  Names outputs_;
};

/// Reads an attribute such as "2 3 4".
Shape shape_named(std::string_view text);

}  // namespace onepass::ort
