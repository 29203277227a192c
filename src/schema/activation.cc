// gated_activation and bias_gate_gelu: their checks, and their table entries.

#include "schema/activation.h"

#include "base/strided.h"
#include "schema/table.h"

namespace onepass {
namespace {

ConstTensor half_of(ConstTensor tensor, bool second) {
  if (!tensor) return tensor;
  const std::int64_t length = tensor.shape[-1] / 2;
  tensor.shape = tensor.shape.with(-1, length);
  if (second && tensor.data != nullptr) {
    tensor.data = bytes_of(tensor) + length * tensor.stride(-1) * size_of(tensor.dtype);
  }
  return tensor;
}

TensorType infer_gelu_gate(const BiasGateGeluInputs& in, const table::NoOptions& /*options*/) {
  return infer_bias_gate_gelu(in);
}

void run_gelu_gate(const BiasGateGeluInputs& in, const Tensor& y,
                   const table::NoOptions& /*options*/, const Context& context) {
  bias_gate_gelu(in, y, context);
}

}  // namespace

void check_activation(const Checker& check, Activation activation) {
  if (activation == Activation::kNone || activation > Activation::kQuickGelu) {
    check.bad_value("activation must be gelu_tanh, gelu, silu, relu, sigmoid or quick_gelu, got ",
                    name_of(activation));
  }
}

TensorType infer_gate(const Checker& check, const GatedActivationInputs& in,
                      const GatedActivationOptions& options) {
  check.rows({"x", in.x});
  check_activation(check, options.activation);
  const Shape shape = check.more_rows({"up", in.up}, in.x.shape);
  const Shape length = check.floats({"bias", in.bias}, {shape[-1]});
  if (in.up) {
    if (options.gate != Gate::kFirst)
      check.bad_value("gate must be first when up is given, as x is then the gate");
    return {in.x.dtype, shape.with(-1, check.floats({"up_bias", in.up_bias}, length)[0])};
  }
  if (in.up_bias) check.bad_value("up_bias needs up; without it, bias covers both halves of x");
  if (length[0] == kUnknown) return {in.x.dtype, shape};
  if (length[0] % 2 != 0)
    check.bad_value("the last axis of x must be even to split in two, got ", length[0]);
  return {in.x.dtype, shape.with(-1, length[0] / 2)};
}

GatedActivationInputs split_gate(const GatedActivationInputs& in, Gate gate) {
  if (in.up) return in;
  const bool second = gate == Gate::kSecond;
  return {half_of(in.x, second), half_of(in.bias, second), half_of(in.x, !second),
          half_of(in.bias, !second)};
}

TensorType infer_gated_activation(const GatedActivationInputs& in,
                                  const GatedActivationOptions& options) {
  return infer_gate(kGated, in, options);
}

TensorType infer_bias_gate_gelu(const BiasGateGeluInputs& in) {
  return infer_gate(kBiasGateGelu, {.x = in.x, .bias = in.bias}, kGeluOnFirstHalf);
}

namespace table {
namespace {

Operator gated_activation_entry() {
  using Input = GatedActivationInputs;
  using Option = GatedActivationOptions;
  return {.name = "gated_activation",
          .parameters = {{"x", &Input::x, Need::kRequired},
                         {"bias", &Input::bias},
                         {"activation", &Option::activation, Need::kRequired},
                         {"gate", &Option::gate},
                         {"up", &Input::up, Role::kSameShape},
                         {"up_bias", &Input::up_bias}},
          .outputs = {{"y"}},
          .functions = functions_of<infer_gated_activation, gated_activation>(),
          .resized_axes = 1};
}

Operator bias_gate_gelu_entry() {
  using Input = BiasGateGeluInputs;
  return {.name = "bias_gate_gelu",
          .parameters = {{"x", &Input::x, Need::kRequired}, {"bias", &Input::bias}},
          .outputs = {{"y"}},
          .functions = functions_of<infer_gelu_gate, run_gelu_gate>(),
          .resized_axes = 1};
}

}  // namespace

std::vector<Operator> activation_operators() {
  return {gated_activation_entry(), bias_gate_gelu_entry()};
}

}  // namespace table
}  // namespace onepass
