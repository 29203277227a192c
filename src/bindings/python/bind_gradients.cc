// The backward passes, for onepass.torch. A gradient has the type of what it is the gradient of.

#include "bindings/python/layers.h"
#include "schema/gradients.h"

namespace onepass::python {
namespace {

using nb::handle;

/// A gradient that is not wanted has None for its parameter.
Tensor gradient_of(Call& call, std::string_view name, handle parameter) {
  return call.output(name, call.input(name, parameter));
}

/// `wanted` has gamma, beta and bias. Returns dx, and their gradients.
nb::object call_norm(handle dy, handle x1, handle x2, handle gamma, handle bias, handle dsum,
                     handle wanted, handle is_rms, handle epsilon, handle axis, handle offset) {
  Call call("norm_backward");
  const NormGradientInputs in{call.input("dy", dy),     call.input("x1", x1),
                              call.input("x2", x2),     call.input("gamma", gamma),
                              call.input("bias", bias), call.input("dsum", dsum)};
  const NormGradientOptions options{truth(is_rms), call.number("epsilon", epsilon),
                                    call.integer("axis", axis),
                                    call.number("gamma_offset", offset)};
  const NormGradients out{call.output("dx", in.x1), gradient_of(call, "gamma", wanted[0]),
                          gradient_of(call, "beta", wanted[1]),
                          gradient_of(call, "bias", wanted[2])};
  return call.run([&](const Context& context) { norm_backward(in, out, options, context); });
}

/// Returns the gradients of x, bias, up and up_bias.
nb::object call_gate(handle dy, handle x, handle bias, handle activation, handle gate, handle up,
                     handle up_bias) {
  Call call("gate_backward");
  const ConstTensor incoming = call.input("dy", dy);
  const GatedActivationInputs in{call.input("x", x), call.input("bias", bias), call.input("up", up),
                                 call.input("up_bias", up_bias)};
  const GatedActivationOptions options{call.choice("activation", activation, activation_named),
                                       call.choice("gate", gate, gate_named)};
  const GateGradients out{call.output("dx", in.x), call.output("dbias", in.bias),
                          call.output("dup", in.up), call.output("dup_bias", in.up_bias)};
  return call.run(
      [&](const Context& context) { gate_backward(incoming, in, out, options, context); });
}

/// Writes to dx. Returns that, and the gradients of gamma, beta and bias.
nb::object call_group_norm(handle dy, handle x, handle gamma, handle beta, handle bias, handle mean,
                           handle variance, handle epsilon, handle offset, handle activation,
                           handle dx) {
  const nb::tuple given = nb::make_tuple(dx, nb::none(), nb::none(), nb::none());
  Call call("group_norm_backward", given);
  const GroupGradientInputs in{call.input("dy", dy),
                               {call.input("x", x), call.input("gamma", gamma),
                                call.input("beta", beta), call.input("bias", bias)},
                               call.input("mean", mean),
                               call.input("variance", variance)};
  const GroupNormOptions options{
      in.mean.shape.rank() == 2 ? in.mean.shape[1] : 0, call.number("epsilon", epsilon),
      call.number("gamma_offset", offset),
      call.optional_choice("activation", activation, activation_named).value_or(Activation::kNone)};
  const NormGradients out{call.output("dx", in.forward.x), call.output("dgamma", in.forward.gamma),
                          call.output("dbeta", in.forward.beta),
                          call.output("dbias", in.forward.bias)};
  return call.run([&](const Context& context) { group_norm_backward(in, out, options, context); });
}

const RecurrentLayer& layer_of(handle object) {
  if (nb::isinstance<Lstm>(object)) return nb::cast<const Lstm&>(object);
  return nb::cast<const Gru&>(object);
}

PackedSteps steps_of(Call& call, handle layer, handle x, handle batch_sizes) {
  const PackedSteps steps{call.input("x", x), call.integers("batch_sizes", batch_sizes)};
  call.check().rows({"x", steps.x});
  call.weigh(steps.x.shape.slice(0, 1), layer_of(layer).packed_bytes() / kBytesPerElement);
  return steps;
}

/// Returns y, h, c and the tape.
nb::object call_forward(handle layer, handle x, handle batch_sizes, handle h0, handle c0) {
  const RecurrentTraining training(layer_of(layer));
  Call call("recurrent training");
  const PackedSteps steps = steps_of(call, layer, x, batch_sizes);
  const ConstTensor h = call.input("h0", h0);
  const ConstTensor c = call.input("c0", c0);
  const auto [types, tape] = training.infer(steps);
  const TrainingResults<Tensor> out{
      {call.output("y", types.y), call.output("h", types.h), call.output("c", types.c)},
      call.output("tape", tape)};
  return call.run([&](const Context& context) { training.forward(steps, h, c, out, context); });
}

/// `weights` has weight_ih, weight_hh and weight_hr, and `incoming` the gradients of y, h and c.
/// Returns those of x, h0, c0, the three weights and the two biases, and the workspace. An LSTM's
/// second bias has the gradient of its first.
nb::object call_backward(handle layer, handle x, handle batch_sizes, handle tape, handle weights,
                         handle incoming, handle wants_dx, handle wants_weights) {
  const RecurrentTraining training(layer_of(layer));
  Call call("recurrent training");
  const RecurrentGradientInputs in{
      steps_of(call, layer, x, batch_sizes),
      call.input("tape", tape),
      {call.input("weight_ih", weights[0]), call.input("weight_hh", weights[1]),
       call.input("weight_hr", weights[2])},
      {call.input("dy", incoming[0]), call.input("dh", incoming[1]),
       call.input("dc", incoming[2])}};
  const auto types = training.infer(in.steps).results;
  const auto learnt = [&](const TensorType& type) {
    return call.output("a weight's gradient", truth(wants_weights) ? type : TensorType());
  };
  const TensorType& matrix = in.weights.weight_ih;
  const TensorType bias{matrix.dtype,
                        {types.h.shape[0], matrix.shape.rank() == 3 ? matrix.shape[1] : 0}};
  const RecurrentGradients out{
      call.output("dx", truth(wants_dx) ? TensorType(in.steps.x) : TensorType()),
      call.output("dh0", types.h),
      call.output("dc0", types.c),
      {learnt(matrix), learnt(in.weights.weight_hh), learnt(in.weights.weight_hr)},
      learnt(bias),
      learnt(types.c ? TensorType() : bias),
      call.output("workspace", training.backward_workspace(in.steps))};
  return call.run([&](const Context& context) { training.backward(in, out, context); });
}

}  // namespace

void bind_gradients(nb::module_& module) {
  define(module, "norm_backward", call_norm);
  define(module, "gate_backward", call_gate);
  define(module, "group_norm_backward", call_group_norm);
  define(module, "recurrent_forward", call_forward);
  define(module, "recurrent_backward", call_backward);
}

}  // namespace onepass::python
