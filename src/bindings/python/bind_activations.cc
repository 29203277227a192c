#include "bindings/python/call.h"

namespace onepass::python {
namespace {

using nb::handle;

nb::object call_gated_activation(handle x, handle bias, handle activation, handle gate, handle up,
                                 handle up_bias, handle out) {
  Call call("gated_activation", out);
  const GatedActivationInputs in{call.input("x", x), call.input("bias", bias), call.input("up", up),
                                 call.input("up_bias", up_bias)};
  const GatedActivationOptions options{call.choice("activation", activation, activation_named),
                                       call.choice("gate", gate, gate_named)};
  const Tensor y = call.output("y", infer_gated_activation(in, options));
  return call.run([&](const Context& context) { gated_activation(in, y, options, context); });
}

nb::object call_bias_gate_gelu(handle x, handle bias, handle out) {
  Call call("bias_gate_gelu", out);
  const BiasGateGeluInputs in{call.input("x", x), call.input("bias", bias)};
  const Tensor y = call.output("y", infer_bias_gate_gelu(in));
  return call.run([&](const Context& context) { bias_gate_gelu(in, y, context); });
}

}  // namespace

void bind_activations(nb::module_& module) {
  define_operator<call_gated_activation>(module, "gated_activation");
  define_operator<call_bias_gate_gelu>(module, "bias_gate_gelu");
}

}  // namespace onepass::python
