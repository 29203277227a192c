#include "bindings/mindspore/call.h"

#include <cmath>
#include <cstddef>
#include <cstring>
#include <limits>

namespace onepass::mindspore {
namespace {

std::string_view type_name(const Parameters& parameters, int index) {
  const char* name = parameters.dtypes[index];
  return name == nullptr ? "" : name;
}

DType dtype_of(std::string_view name) {
  if (name == "float8e4m3fn") return DType::kFloat8E4M3FN;
  if (name == "float8e5m2") return DType::kFloat8E5M2;
  return dtype_named(name);
}

}  // namespace

Call::Call(std::string_view op, const Parameters& parameters)
    : check_(op), parameters_(parameters) {
  if (parameters.count <= 0 || parameters.data == nullptr || parameters.ranks == nullptr ||
      parameters.shapes == nullptr || parameters.dtypes == nullptr) {
    check_.bad_value("the call has no parameters");
  }
  while (type_name(parameters, options_index_) != "float64") {
    if (++options_index_ == parameters.count) {
      check_.bad_type("the last input must be the options, a float64 vector");
    }
  }
  if (parameters.ranks[options_index_] != 1 || parameters.shapes[options_index_] == nullptr ||
      parameters.data[options_index_] == nullptr) {
    check_.bad_type("only the options may be float64, and they must be a vector with data");
  }
  option_count_ = parameters.shapes[options_index_][0];
  given_ = integer("given", 0, std::numeric_limits<int>::max());
}

ConstTensor Call::input(std::string_view name) {
  const bool is_given = given_ % 2 != 0;
  given_ /= 2;
  if (!is_given) return {};
  if (inputs_read_ == options_index_) check_.bad_value("input ", name, " is missing");
  return tensor(name, inputs_read_++);
}

double Call::number(std::string_view name) {
  if (options_read_ >= option_count_) check_.bad_value("option ", name, " is missing");
  const auto* values = static_cast<const std::byte*>(parameters_.data[options_index_]);
  double value = 0;
  std::memcpy(&value, values + sizeof value * options_read_++, sizeof value);
  return value;
}

std::int64_t Call::integer(std::string_view name, std::int64_t least, std::int64_t most) {
  const double value = number(name);
  if (value != std::floor(value) || value < static_cast<double>(least) ||
      value > static_cast<double>(most)) {
    check_.bad_value("option ", name, " must be an integer from ", least, " to ", most, ", got ",
                     value);
  }
  return static_cast<std::int64_t>(value);
}

Tensor Call::output(std::string_view name, const TensorType& type) {
  if (!type) return {};
  const int index = options_index_ + ++outputs_read_;
  if (index >= parameters_.count) check_.bad_value("output ", name, " is missing");
  return tensor(name, index);
}

void Call::finish() const {
  const auto require = [&](std::string_view what, std::int64_t expected, std::int64_t actual) {
    if (actual != expected) check_.bad_value("expected ", expected, " ", what, ", got ", actual);
  };
  if (given_ != 0) check_.bad_value("option given has a bit set beyond the last input");
  require("inputs before the options", inputs_read_, options_index_);
  require("options", options_read_, option_count_);
  require("outputs", outputs_read_, parameters_.count - options_index_ - 1);
}

Tensor Call::tensor(std::string_view name, int index) const {
  const DType dtype = dtype_of(type_name(parameters_, index));
  if (dtype == DType::kNone) {
    check_.bad_type(name, " has the unsupported type '", type_name(parameters_, index), "'");
  }
  const int rank = parameters_.ranks[index];
  if (rank < 0 || rank > kMaxRank) {
    check_.bad_value(name, " must have 0 to ", kMaxRank, " axes, got ", rank);
  }
  const std::int64_t* sizes = parameters_.shapes[index];
  if (rank > 0 && sizes == nullptr) check_.bad_value(name, " has no shape");
  Shape shape;
  for (int axis = 0; axis < rank; ++axis) {
    if (sizes[axis] < 0) check_.bad_value(name, " has an unknown size on axis ", axis);
    shape.push_back(sizes[axis]);
  }
  return {parameters_.data[index], dtype, shape};
}

}  // namespace onepass::mindspore
