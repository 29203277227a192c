#include "base/checker.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/overlap.h"

namespace onepass {
namespace {

/// The most elements that a tensor may hold or span. Sums of a few byte offsets stay in 64 bits.
constexpr std::int64_t kMaxElements = std::int64_t{1} << 56;

bool agree(std::int64_t a, std::int64_t b) { return a == b || a == kUnknown || b == kUnknown; }

}  // namespace

void Checker::required(Argument argument) const {
  if (!argument.tensor) bad_type(argument.name, " is required");
}

void Checker::floating(std::string_view name, DType dtype) const {
  if (dtype > DType::kBFloat16) {
    bad_type(name, " must be float32, float16 or bfloat16, got ", dtype);
  }
}

void Checker::integers(Argument argument) const {
  const DType dtype = argument.tensor.dtype;
  if (argument.tensor && (dtype < DType::kInt8 || dtype > DType::kInt64)) {
    bad_type(argument.name, " must hold integers, got ", dtype);
  }
}

void Checker::rows(Argument argument) const {
  required(argument);
  floating(argument);
  if (argument.tensor.shape.rank() == 0) {
    bad_value(argument.name, " must have at least one axis, got a scalar");
  }
  fits(argument.name, argument.tensor.shape);
}

Shape Checker::more_rows(Argument argument, const Shape& shape) const {
  // Only where it is the first to tell the rank.
  if (argument.tensor && !shape.has_rank()) rows(argument);
  return floats(argument, shape);
}

Shape Checker::matches(Argument argument, const Shape& shape) const {
  const Shape& given = argument.tensor.shape;
  if (!argument.tensor || !given.has_rank() || given == shape) return shape;
  if (!shape.has_rank()) return given;
  if (!std::ranges::equal(given, shape, agree)) {
    bad_value(argument.name, " must have shape ", shape, ", got ", given);
  }
  Shape merged;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    merged.push_back(std::max(given[axis], shape[axis]));
  }
  return merged;
}

Shape Checker::floats(Argument argument, const Shape& shape) const {
  floating(argument);
  return matches(argument, shape);
}

void Checker::broadcasts(Argument argument, const Shape& shape) const {
  floating(argument);
  const Shape& given = argument.tensor.shape;
  if (!argument.tensor || !shape.has_rank()) return;
  bool good = given.rank() <= shape.rank();
  for (int axis = -1; good && axis >= -given.rank(); --axis) {
    good = given[axis] == 1 || agree(given[axis], shape[axis]);
  }
  if (!good) bad_value(argument.name, " must broadcast to shape ", shape, ", got ", given);
}

void Checker::fits(std::string_view name, const Shape& shape) const {
  std::int64_t product = 1;
  for (const std::int64_t size : shape) {
    if (size > 0 && (__builtin_mul_overflow(product, size, &product) || product > kMaxElements)) {
      bad_value(name, " must have at most 2^56 elements, got shape ", shape);
    }
  }
}

void Checker::epsilon(double value) const {
  if (!(value >= 0 && value <= std::numeric_limits<float>::max())) {
    bad_value("epsilon must be finite and not negative, got ", value);
  }
}

void Checker::finite(std::string_view name, double value) const {
  if (!(std::abs(value) <= std::numeric_limits<float>::max())) {
    bad_value(name, " must be a finite float32, got ", value);
  }
}

DType Checker::result_dtype(DType requested, DType input) const {
  floating("dtype", requested);
  return requested == DType::kNone ? input : requested;
}

void Checker::addressable(Argument argument, const Context& context) const {
  const auto& [name, tensor] = argument;
  if (!tensor.shape.has_rank() || std::ranges::count(tensor.shape, kUnknown) > 0) {
    bad_value(name, " must have known sizes to run, got ", tensor.shape);
  }
  fits(name, tensor.shape);
  for (int axis = 0; axis < tensor.shape.rank(); ++axis) {
    const std::int64_t stride = tensor.stride(axis);
    std::int64_t span = 0;
    if (__builtin_mul_overflow(stride, std::max<std::int64_t>(tensor.shape[axis] - 1, 1), &span) ||
        span > kMaxElements / kMaxRank || span < -kMaxElements / kMaxRank) {
      bad_value(name, " must span at most 2^53 elements along an axis, got stride ", stride,
                " in shape ", tensor.shape);
    }
  }
  if (tensor.data == nullptr && context.plan_only == nullptr && tensor.shape.elements() != 0) {
    bad_value(name, " must have data, got a null pointer for shape ", tensor.shape);
  }
}

void Checker::as_expected(const Result& output) const {
  const TensorType& given = output.tensor;
  if (!output.expected) {
    if (given) bad_value("output ", output.name, " is off and must be left out, got ", given);
  } else if (given.dtype != output.expected.dtype) {
    bad_type("output ", output.name, " must be ", output.expected, ", got ", given);
  } else if (given.shape != output.expected.shape) {
    bad_value("output ", output.name, " must be ", output.expected, ", got ", given);
  }
}

void Checker::memory(std::initializer_list<Argument> inputs, std::initializer_list<Result> outputs,
                     const Context& context) const {
  for (const Argument& input : inputs) {
    if (input.tensor) addressable(input, context);
  }
  for (const Result& output : outputs) {
    as_expected(output);
    if (!output.tensor) continue;
    addressable({output.name, output.tensor}, context);
    if (overlaps_itself(output.tensor)) {
      bad_value("output ", output.name, " must not overlap itself, as its strides make it do");
    }
    if (context.plan_only != nullptr) continue;
    for (const Argument& input : inputs) {
      if (!input.tensor || !overlap(output.tensor, input.tensor)) continue;
      if (output.in_place && same_view(output.tensor, input.tensor)) continue;
      bad_value("output ", output.name, " overlaps ", input.name, "; it must be ",
                output.in_place ? "exactly that input or " : "", "apart from it");
    }
    for (const Result* other = outputs.begin(); other != &output; ++other) {
      if (other->tensor && overlap(output.tensor, other->tensor)) {
        bad_value("outputs ", other->name, " and ", output.name, " must not overlap");
      }
    }
  }
}

}  // namespace onepass
