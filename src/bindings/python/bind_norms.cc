#include "bindings/python/call.h"

namespace onepass::python {
namespace {

using nb::handle;

nb::object call_layer_norm(handle x, handle gamma, handle beta, handle epsilon, handle axis,
                           handle return_stats, handle gamma_offset, handle dtype, handle out) {
  Call call("layer_norm", out);
  const LayerNormInputs in{call.input("x", x), call.input("gamma", gamma),
                           call.input("beta", beta)};
  const LayerNormOptions options{call.number("epsilon", epsilon), call.integer("axis", axis),
                                 truth(return_stats), call.number("gamma_offset", gamma_offset),
                                 call.dtype("dtype", dtype)};
  const auto types = infer_layer_norm(in, options);
  const NormResults<Tensor> results{call.output("y", types.y),
                                    call.optional_output("mean", types.mean),
                                    call.optional_output("variance", types.variance)};
  return call.run([&](const Context& context) { layer_norm(in, results, options, context); });
}

nb::object call_rms_norm(handle x, handle gamma, handle epsilon, handle axis, handle gamma_offset,
                         handle dtype, handle out) {
  Call call("rms_norm", out);
  const RmsNormInputs in{call.input("x", x), call.input("gamma", gamma)};
  const RmsNormOptions options{call.number("epsilon", epsilon), call.integer("axis", axis),
                               call.number("gamma_offset", gamma_offset),
                               call.dtype("dtype", dtype)};
  const Tensor y = call.output("y", infer_rms_norm(in, options));
  return call.run([&](const Context& context) { rms_norm(in, y, options, context); });
}

nb::object call_add_layer_norm(handle x1, handle x2, handle gamma, handle beta, handle bias,
                               handle epsilon, handle return_sum, handle gamma_offset, handle dtype,
                               handle out) {
  Call call("add_layer_norm", out);
  const AddLayerNormInputs in{call.input("x1", x1), call.input("x2", x2),
                              call.input("gamma", gamma), call.input("beta", beta),
                              call.input("bias", bias)};
  const AddLayerNormOptions options{call.number("epsilon", epsilon), truth(return_sum),
                                    call.number("gamma_offset", gamma_offset),
                                    call.dtype("dtype", dtype)};
  const auto types = infer_add_layer_norm(in, options);
  const AddNormResults<Tensor> results{call.output("y", types.y),
                                       call.optional_output("x", types.x)};
  return call.run([&](const Context& context) { add_layer_norm(in, results, options, context); });
}

nb::object call_add_rms_norm(handle x1, handle x2, handle gamma, handle bias, handle epsilon,
                             handle return_sum, handle gamma_offset, handle dtype, handle out) {
  Call call("add_rms_norm", out);
  const AddRmsNormInputs in{call.input("x1", x1), call.input("x2", x2), call.input("gamma", gamma),
                            call.input("bias", bias)};
  const AddRmsNormOptions options{call.number("epsilon", epsilon), truth(return_sum),
                                  call.number("gamma_offset", gamma_offset),
                                  call.dtype("dtype", dtype)};
  const auto types = infer_add_rms_norm(in, options);
  const AddNormResults<Tensor> results{call.output("y", types.y),
                                       call.optional_output("x", types.x)};
  return call.run([&](const Context& context) { add_rms_norm(in, results, options, context); });
}

}  // namespace

void bind_norms(nb::module_& module) {
  define_operator<call_layer_norm>(module, "layer_norm");
  define_operator<call_rms_norm>(module, "rms_norm");
  define_operator<call_add_layer_norm>(module, "add_layer_norm");
  define_operator<call_add_rms_norm>(module, "add_rms_norm");
}

}  // namespace onepass::python
