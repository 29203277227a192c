// What prepares a layer for int8, and is no operator of the table.

#include "bindings/python/call.h"
#include "schema/suitability.h"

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

nb::object call_survey_layer(handle weight, handle bias, handle can_balance) {
  Call call("survey_layer");
  const SurveyInputs in{call.input("weight", weight), call.input("bias", bias), truth(can_balance)};
  const Shape shape = call.check().matches({"weight", in.weight}, {kUnknown, kUnknown});
  const Tensor sizes = call.output("sizes", {DType::kFloat32, {shape[1]}});
  std::string_view obstacle;
  nb::object result =
      call.run([&](const Context& /*context*/) { obstacle = survey_layer(in, sizes); });
  return nb::make_tuple(to_text(obstacle).c_str(), result);
}

nb::object call_balance_layers(handle sizes, handle same_rows) {
  Call call("balance_layers");
  const ConstTensor given = call.input("sizes", sizes);
  const bool are_shared = truth(same_rows);
  const Tensor factors = call.output("factors", {DType::kFloat32, given.shape});
  return call.run([&](const Context& /*context*/) { balance_layers(given, are_shared, factors); });
}

}  // namespace

void bind_smoothing(nb::module_& module) {
  define(module, "smoothing_scale", call_smoothing_scale);
  define(module, "survey_layer", call_survey_layer);
  define(module, "balance_layers", call_balance_layers);
}

}  // namespace onepass::python
