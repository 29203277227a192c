// The driver of the gated activations' backward pass.

#include "cpu/activation/gate_kernels.h"
#include "cpu/rows/row_gradient.h"
#include "schema/activation.h"
#include "schema/gradients.h"

namespace onepass {
namespace {

constexpr Checker kGateBackward("gate_backward");

/// split_gate gives its halves as inputs.
Tensor writable(const ConstTensor& half) {
  return {bytes_of(half), half.dtype, half.shape, half.strides};
}

class GateGradient final : public RowGradient {
 public:
  GateGradient(const ConstTensor& dy, const GatedActivationInputs& in,
               const GatedActivationInputs& out, Activation activation)
      : RowGradient(dy.shape, dy.shape.rank() - 1),
        activation_(activation),
        dy_(grid().input(dy)),
        gate_(grid().input(in.x)),
        up_(grid().input(in.up)),
        dgate_(grid().output(writable(out.x))),
        dup_(grid().output(writable(out.up))) {}

 private:
  void compute(const Tile& tile, const Tables& parameters, const Tables& sums,
               float* /*row*/) const override {
    cpu::gate_gradient({tile[dy_], tile[gate_], tile[up_], tile[dgate_], tile[dup_], parameters[0],
                        parameters[1], sums[0], sums[1], activation_},
                       tile.extent);
  }

  Activation activation_;
  Slot dy_, gate_, up_, dgate_, dup_;
};

}  // namespace

void gate_backward(const ConstTensor& dy, const GatedActivationInputs& in, const GateGradients& out,
                   const GatedActivationOptions& options, const Context& context) {
  const GatedActivationInputs gradients{out.dx, out.dbias, out.dup, out.dup_bias};
  kGateBackward.required({"dy", dy});
  kGateBackward.floats({"dy", dy}, infer_gate(kGateBackward, in, options).shape);
  kGateBackward.floats({"dy", dy}, infer_gate(kGateBackward, gradients, options).shape);
  kGateBackward.memory({{"dy", dy}, {"x", in.x}, {"up", in.up}},
                       {{"dx", out.dx, out.dx, false}, {"dup", out.dup, out.dup, false}}, context);
  const GatedActivationInputs halves = split_gate(in, options.gate);
  const GatedActivationInputs results = split_gate(gradients, options.gate);
  GateGradient(dy, halves, results, options.activation)
      .run(kGateBackward, {halves.bias, halves.up_bias},
           {writable(results.bias), writable(results.up_bias)}, context);
}

}  // namespace onepass
