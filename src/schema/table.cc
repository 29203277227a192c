#include "schema/table.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "base/message.h"

namespace onepass::table {

// Each of these is beside its operators' checks, in the file of its name.
std::vector<Operator> norm_operators();
std::vector<Operator> quantize_operators();
std::vector<Operator> activation_operators();
std::vector<Operator> group_norm_operators();
std::vector<Operator> recurrent_operators();
std::vector<Operator> layout_operators();
std::vector<Operator> attention_operators();
std::vector<Operator> rotary_operators();

namespace {

constexpr std::array kFamilies{norm_operators,       quantize_operators,  activation_operators,
                               group_norm_operators, recurrent_operators, layout_operators,
                               attention_operators,  rotary_operators};

/// Front ends write through an entry, so one that does not fit its functions must never be used.
void verify(const Operator& op) {
  const auto require = [&](bool holds, std::string_view what) {
    if (!holds) throw std::logic_error(join("the table's entry of ", op.name, " misstates ", what));
  };
  require(!op.parameters.empty() && op.parameters[0].is_input(), "its first input");
  require(op.outputs.size() == op.functions.outputs, "its outputs");
  for (const Parameter& parameter : op.parameters) {
    require(parameter.owner == (parameter.is_input() ? op.functions.inputs : op.functions.options),
            parameter.name);
  }
  for (const Output& output : op.outputs) {
    require(output.switched_by.empty() ||
                std::ranges::count(op.parameters, output.switched_by, &Parameter::name) == 1,
            output.name);
  }
}

template <class Entry>
const Entry& named(const std::vector<Entry>& entries, std::string_view name) {
  const auto found = std::ranges::find(entries, name, &Entry::name);
  if (found == entries.end()) throw std::logic_error(join("the table has no ", name));
  return *found;
}

}  // namespace

void copy_bytes(void* to, const void* from, std::size_t size) { std::memcpy(to, from, size); }

// Neither list is ever destroyed: other threads may still be calling as the process exits.

const std::vector<Operator>& operators() {
  static const auto* const all = [] {
    std::vector<Operator> entries;
    for (const auto family : kFamilies) std::ranges::copy(family(), std::back_inserter(entries));
    std::ranges::for_each(entries, verify);
    return new std::vector(std::move(entries));
  }();
  return *all;
}

const std::vector<Layer>& layers() {
  static const auto* const all = new std::vector<Layer>{
      {"LSTM", {"y", "h", "c"}},
      {"LSTMCell", {"h", "c"}},
      {"GRU", {"y", "h"}},
      {"QuantizedLinear", {"result"}},
      {"QuantizedLinearGroup", {"result1", "result2", "result3", "result4"}},
      {"QuantizedMLP", {"result"}},
      {"QuantizedConv", {"result"}},
      {"RestoreRows", {"result"}},
  };
  return *all;
}

const Operator& operator_named(std::string_view name) { return named(operators(), name); }
const Layer& layer_named(std::string_view name) { return named(layers(), name); }

}  // namespace onepass::table
