// gated_activation, and bias_gate_gelu, which is one choice of its options.

#include "schema/activation.h"

#include "cpu/activation/gate_kernels.h"
#include "cpu/rows/row_operator.h"

namespace onepass {
namespace {

constexpr Checker kGated("gated_activation");
constexpr Checker kBiasGateGelu("bias_gate_gelu");
constexpr GatedActivationOptions kGeluOnFirstHalf{.activation = Activation::kGeluTanh};

ConstTensor half_of(ConstTensor tensor, bool second) {
  if (!tensor) return tensor;
  const std::int64_t length = tensor.shape[-1] / 2;
  tensor.shape = tensor.shape.with(-1, length);
  if (second && tensor.data != nullptr) {
    tensor.data = bytes_of(tensor) + length * tensor.stride(-1) * size_of(tensor.dtype);
  }
  return tensor;
}

/// Without biases, dense tensors are one long row, however short their own are.
int first_column_axis(const GatedActivationInputs& in, const Tensor& y) {
  const int rank = y.shape.rank();
  const auto is_dense = [&](const ConstTensor& tensor) {
    Axes axes;
    axes.append(tensor, y.shape, 0, rank);
    return axes.is_dense(size_of(tensor.dtype));
  };
  const bool joins = !in.bias && !in.up_bias;
  return joins && is_dense(in.x) && is_dense(in.up) && is_dense(y) ? 0 : rank - 1;
}

class GateOperator final : public RowOperator {
 public:
  GateOperator(const GatedActivationInputs& in, const Tensor& y, Activation activation)
      : RowOperator(y.shape, first_column_axis(in, y), {.per_element = 0.4, .reduces = false}),
        activation_(activation),
        gate_(grid().input(in.x)),
        gate_bias_(grid().input(in.bias)),
        up_(grid().input(in.up)),
        up_bias_(grid().input(in.up_bias)),
        y_(grid().output(y)) {}

  void apply(const Tile& tile, cpu::RowStates /*states*/) const override {
    cpu::gate({tile[gate_], tile[gate_bias_], tile[up_], tile[up_bias_], activation_, tile[y_]},
              tile.extent);
  }

 private:
  Activation activation_;
  Slot gate_, gate_bias_, up_, up_bias_, y_;
};

void run(const Checker& check, const GatedActivationInputs& in, const Tensor& y,
         const GatedActivationOptions& options, const Context& context) {
  const TensorType type = infer_gate(check, in, options);
  check.memory({{"x", in.x}, {"bias", in.bias}, {"up", in.up}, {"up_bias", in.up_bias}},
               {{"y", y, type}}, context);
  GateOperator(split_gate(in, options.gate), y, options.activation).run(check, in.x, context);
}

}  // namespace

void check_activation(const Checker& check, Activation activation) {
  if (activation == Activation::kNone || activation > Activation::kSigmoid) {
    check.bad_value("activation must be gelu_tanh, gelu, silu, relu or sigmoid, got ",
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

void gated_activation(const GatedActivationInputs& in, const Tensor& y,
                      const GatedActivationOptions& options, const Context& context) {
  run(kGated, in, y, options, context);
}

TensorType infer_bias_gate_gelu(const BiasGateGeluInputs& in) {
  return infer_gate(kBiasGateGelu, {.x = in.x, .bias = in.bias}, kGeluOnFirstHalf);
}

void bias_gate_gelu(const BiasGateGeluInputs& in, const Tensor& y, const Context& context) {
  run(kBiasGateGelu, {.x = in.x, .bias = in.bias}, y, kGeluOnFirstHalf, context);
}

}  // namespace onepass
