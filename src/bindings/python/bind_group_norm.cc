#include "bindings/python/call.h"

namespace onepass::python {
namespace {

using nb::handle;

nb::object call_group_norm(handle x, handle num_groups, handle gamma, handle beta, handle bias,
                           handle epsilon, handle gamma_offset, handle activation,
                           handle return_stats, handle out) {
  Call call("group_norm", out);
  const GroupNormInputs in{call.input("x", x), call.input("gamma", gamma), call.input("beta", beta),
                           call.input("bias", bias)};
  const GroupNormOptions options{
      call.size("num_groups", num_groups), call.number("epsilon", epsilon),
      call.number("gamma_offset", gamma_offset),
      activation.is_none() ? Activation::kNone
                           : call.choice("activation", activation, activation_named),
      truth(return_stats)};
  const auto types = infer_group_norm(in, options);
  const NormResults<Tensor> results{call.output("y", types.y, group_norm_strides(in.x)),
                                    call.optional_output("mean", types.mean),
                                    call.optional_output("variance", types.variance)};
  return call.run([&](const Context& context) { group_norm(in, results, options, context); });
}

}  // namespace

void bind_group_norm(nb::module_& module) {
  define_operator<call_group_norm>(module, "group_norm");
}

}  // namespace onepass::python
