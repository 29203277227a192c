// smoothing_scale, which prepares a layer and is no operator of the table.

#include "bindings/python/call.h"

namespace onepass::python {
namespace {

using nb::handle;

nb::object call_smoothing_scale(handle width, handle input_max, handle weight_max) {
  Call call("smoothing_scale");
  const SmoothingScaleInputs in{call.input("input_max", input_max),
                                call.input("weight_max", weight_max)};
  const std::int64_t size = call.size("width", width);
  if (size < 0) call.check().bad_value("width must not be negative, got ", size);
  const Tensor scale = call.output("scale", {DType::kFloat32, {size}});
  return call.run([&](const Context& /*context*/) { smoothing_scale(in, scale); });
}

}  // namespace

void bind_smoothing(nb::module_& module) {
  define(module, "smoothing_scale", call_smoothing_scale);
}

}  // namespace onepass::python
