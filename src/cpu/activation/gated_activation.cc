// gated_activation, and bias_gate_gelu, which is one choice of its options.

#include "schema/activation.h"

#include "cpu/activation/gate_kernels.h"
#include "cpu/rows/row_operator.h"

namespace onepass {
namespace {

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

void gated_activation(const GatedActivationInputs& in, const Tensor& y,
                      const GatedActivationOptions& options, const Context& context) {
  run(kGated, in, y, options, context);
}

void bias_gate_gelu(const BiasGateGeluInputs& in, const Tensor& y, const Context& context) {
  run(kBiasGateGelu, {.x = in.x, .bias = in.bias}, y, kGeluOnFirstHalf, context);
}

}  // namespace onepass
