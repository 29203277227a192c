#include "schema/convolution.h"

#include <algorithm>

#include "schema/linear.h"

namespace onepass {
namespace {

/// No sum or product of two such sizes overflows.
constexpr std::int64_t kLargestSize = 1 << 30;

void check_sizes(std::string_view name, const Shape& sizes, int count, std::int64_t least) {
  const auto is_allowed = [&](std::int64_t size) { return size >= least && size <= kLargestSize; };
  if (sizes.rank() != count || !std::ranges::all_of(sizes, is_allowed)) {
    kConvolution.bad_value(name, " must have ", count, " sizes from ", least, " to 2^30, got ",
                           sizes);
  }
}

}  // namespace

TensorType infer_convolution(const Shape& weight, const ConstTensor& x,
                             const ConvolutionOptions& options) {
  const int axes = std::clamp(options.kernel.rank(), 1, 2);
  check_sizes("kernel", options.kernel, axes, 1);
  check_sizes("strides", options.strides, axes, 1);
  check_sizes("dilations", options.dilations, axes, 1);
  check_sizes("pads", options.pads, 2 * axes, 0);
  const std::int64_t taps = options.kernel.elements();
  if (weight[1] != kUnknown && weight[1] % taps != 0) {
    kConvolution.bad_value("a kernel of ", options.kernel, " must divide the ", weight[1],
                           " inputs of the weight");
  }
  kConvolution.required({"x", x});
  Shape shape{kUnknown, weight[1] == kUnknown ? kUnknown : weight[1] / taps, kUnknown};
  if (axes == 2) shape.push_back(kUnknown);
  const Shape given = kConvolution.floats({"x", x}, shape);
  shape = given.with(1, activated_width(kConvolution, weight[0], options.activation, {}));
  for (int axis = 0; axis < axes; ++axis) {
    if (given[2 + axis] == kUnknown) continue;
    kConvolution.fits("x", {given[2 + axis]});
    const std::int64_t padded = given[2 + axis] + options.pads[axis] + options.pads[axes + axis];
    const std::int64_t reach = (options.kernel[axis] - 1) * options.dilations[axis] + 1;
    if (padded < reach) {
      kConvolution.bad_value("axis ", 2 + axis, " of x must be at least as long as the kernel's ",
                             reach, ", got ", padded, " with its padding");
    }
    shape = shape.with(2 + axis, (padded - reach) / options.strides[axis] + 1);
  }
  return {x.dtype, shape};
}

}  // namespace onepass
