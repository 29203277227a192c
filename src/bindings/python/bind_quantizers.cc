#include "bindings/python/call.h"

namespace onepass::python {
namespace {

using nb::handle;

std::optional<std::array<bool, 4>> mask_from(const Call& call, handle object) {
  if (object.is_none()) return std::nullopt;
  if (PySequence_Check(object.ptr()) == 0 || nb::isinstance<nb::str>(object)) {
    call.check().bad_type("output_mask must be a sequence of four booleans, got ",
                          nb::repr(object).c_str());
  }
  std::array<bool, 4> mask{};
  const std::size_t length = nb::len(object);
  if (length == 0) return std::nullopt;
  if (length != mask.size())
    call.check().bad_value("output_mask must hold four booleans, got ", length);
  for (std::size_t index = 0; index < length; ++index) mask[index] = truth(object[index]);
  return mask;
}

nb::object call_fused(handle x1, handle x2, handle gamma, handle smooth_scale1,
                      handle smooth_scale2, handle beta, handle epsilon, handle gamma_offset,
                      handle output_mask, handle dst_type, handle min_scale, handle rotate,
                      handle out) {
  Call call("add_rms_norm_dynamic_quant", out);
  const AddRmsNormDynamicQuantInputs in{call.input("x1", x1),
                                        call.input("x2", x2),
                                        call.input("gamma", gamma),
                                        call.input("smooth_scale1", smooth_scale1),
                                        call.input("smooth_scale2", smooth_scale2),
                                        call.input("beta", beta)};
  const AddRmsNormDynamicQuantOptions options{
      call.number("epsilon", epsilon),     call.number("gamma_offset", gamma_offset),
      mask_from(call, output_mask),        call.quant_type("dst_type", dst_type),
      call.number("min_scale", min_scale), truth(rotate)};
  const auto types = infer_add_rms_norm_dynamic_quant(in, options);
  const AddRmsNormDynamicQuantResults<Tensor> results{
      call.output("y1", types.y1),        call.output("y2", types.y2),
      call.output("y3", types.y3),        call.output("y4", types.y4),
      call.output("x", types.x),          call.output("scale1", types.scale1),
      call.output("scale2", types.scale2)};
  return call.run(
      [&](const Context& context) { add_rms_norm_dynamic_quant(in, results, options, context); });
}

nb::object call_dynamic_quant(handle x, handle smooth_scale, handle dst_type, handle rotate,
                              handle out) {
  Call call("dynamic_quant", out);
  const DynamicQuantInputs in{call.input("x", x), call.input("smooth_scale", smooth_scale)};
  const DynamicQuantOptions options{call.quant_type("dst_type", dst_type), truth(rotate)};
  const auto types = infer_dynamic_quant(in, options);
  const DynamicQuantResults<Tensor> results{call.output("y", types.y),
                                            call.output("scale", types.scale)};
  return call.run([&](const Context& context) { dynamic_quant(in, results, options, context); });
}

nb::object call_after_layer_norm(handle x1, handle x2, handle gamma, handle beta,
                                 handle smooth_scale, handle epsilon, handle return_normalized,
                                 handle return_sum, handle dst_type, handle rotate, handle out) {
  Call call("add_layer_norm_dynamic_quant", out);
  const AddLayerNormDynamicQuantInputs in{call.input("x1", x1), call.input("x2", x2),
                                          call.input("gamma", gamma), call.input("beta", beta),
                                          call.input("smooth_scale", smooth_scale)};
  const AddLayerNormDynamicQuantOptions options{
      call.number("epsilon", epsilon), truth(return_normalized), truth(return_sum),
      call.quant_type("dst_type", dst_type), truth(rotate)};
  const auto types = infer_add_layer_norm_dynamic_quant(in, options);
  const AddLayerNormDynamicQuantResults<Tensor> results{
      call.output("y", types.y), call.output("scale", types.scale),
      call.output("normalized", types.normalized), call.output("x", types.x)};
  return call.run(
      [&](const Context& context) { add_layer_norm_dynamic_quant(in, results, options, context); });
}

nb::object call_after_activation(handle x, handle bias, handle activation, handle gate, handle up,
                                 handle up_bias, handle smooth_scale, handle dst_type,
                                 handle rotate, handle out) {
  Call call("activation_dynamic_quant", out);
  const ActivationDynamicQuantInputs in{call.input("x", x), call.input("bias", bias),
                                        call.input("up", up), call.input("up_bias", up_bias),
                                        call.input("smooth_scale", smooth_scale)};
  const ActivationDynamicQuantOptions options{
      call.choice("activation", activation, activation_named),
      call.optional_choice("gate", gate, gate_named), call.quant_type("dst_type", dst_type),
      truth(rotate)};
  const auto types = infer_activation_dynamic_quant(in, options);
  const DynamicQuantResults<Tensor> results{call.output("y", types.y),
                                            call.output("scale", types.scale)};
  return call.run(
      [&](const Context& context) { activation_dynamic_quant(in, results, options, context); });
}

nb::object call_smoothing_scale(handle width, handle input_max, handle weight_max) {
  Call call("smoothing_scale");
  const SmoothingScaleInputs in{call.input("input_max", input_max),
                                call.input("weight_max", weight_max)};
  const std::int64_t size = call.size("width", width);
  if (size < 0) call.check().bad_value("width must not be negative, got ", size);
  const Tensor scale = call.output("scale", {DType::kFloat32, {size}});
  return call.run([&](const Context& /*context*/) { smoothing_scale(in, scale); });
}

nb::object call_dequantize(handle y, handle scale, handle src_type) {
  Call call("dequantize");
  const DequantizeInputs in{call.input("y", y), call.input("scale", scale)};
  DequantizeOptions options;
  if (!src_type.is_none()) options.src_type = call.quant_type("src_type", src_type);
  const Tensor x = call.output("x", infer_dequantize(in, options));
  return call.run([&](const Context& context) { dequantize(in, x, options, context); });
}

}  // namespace

void bind_quantizers(nb::module_& module) {
  define_operator<call_fused>(module, "add_rms_norm_dynamic_quant");
  define_operator<call_dynamic_quant>(module, "dynamic_quant");
  define_operator<call_after_layer_norm>(module, "add_layer_norm_dynamic_quant");
  define_operator<call_after_activation>(module, "activation_dynamic_quant");
  define(module, "smoothing_scale", call_smoothing_scale);
  define_operator<call_dequantize>(module, "dequantize");
}

}  // namespace onepass::python
