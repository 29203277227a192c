#include "bindings/onnxruntime/node.h"

#include <algorithm>
#include <array>
#include <sstream>

namespace onepass::ort {

Node::Node(const Schema& schema, Reader read, std::size_t inputs)
    : schema_(schema),
      check_(schema.name),
      inputs_(read_names(read, "inputs", schema.inputs, inputs)),
      outputs_(read_names(read, "outputs", schema.outputs, schema.outputs.size())) {
  if (inputs != inputs_.size())
    check_.bad_value("the node has ", inputs, " inputs, but names for ", inputs_.size());
  for (const Attribute& attribute : schema.attributes) {
    attributes_.push_back({attribute.name, read_as(read, attribute)});
  }
}

int Node::position(const Names& names, std::string_view name) {
  const auto found = std::ranges::find(names, name);
  return found == names.end() ? -1 : static_cast<int>(found - names.begin());
}

const AttributeValue& Node::value_of(std::string_view name) const {
  for (const Attribute& attribute : attributes_) {
    if (name == attribute.name) return attribute.value;
  }
  check_.bad_value("has no attribute ", name);
}

AttributeValue Node::read_as(Reader read, const Attribute& attribute) const {
  constexpr std::array kKinds{"an integer", "a float", "a string"};
  std::optional<AttributeValue> given;
  read(std::string(attribute.name).c_str(), given);
  if (given && given->index() != attribute.value.index()) {
    check_.bad_type(attribute.name, " must be ", kKinds.at(attribute.value.index()), ", got ",
                    kKinds.at(given->index()));
  }
  return given.value_or(attribute.value);
}

Names Node::read_names(Reader read, const char* attribute, const Names& known,
                       std::size_t unnamed) const {
  std::istringstream words(std::get<std::string>(read_as(read, {attribute, ""})));
  Names names;
  for (std::string word; words >> word;) {
    const auto found = std::ranges::find(known, word);
    if (found == known.end() || position(names, word) >= 0) {
      check_.bad_value(attribute, " must name each of the operator's at most once, got '", word,
                       "'");
    }
    names.push_back(*found);
  }
  if (names.empty()) {
    names = known;
    names.resize(std::min(known.size(), unnamed));
  }
  return names;
}

Shape shape_named(std::string_view text) {
  std::istringstream sizes{std::string(text)};
  Shape shape;
  for (std::int64_t size = 0; sizes >> size && size >= 0;) {
    shape.push_back(size);
    if (sizes.eof()) return shape;
  }
  fail(Error::Kind::kValue, "must be sizes with spaces between them, got '", text, "'");
}

}  // namespace onepass::ort
