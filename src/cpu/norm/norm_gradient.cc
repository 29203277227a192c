// The driver of the row norms' backward pass.

#include "cpu/norm/norm_kernels.h"
#include "cpu/rows/row_gradient.h"
#include "schema/gradients.h"

namespace onepass {
namespace {

constexpr Checker kNormBackward("norm_backward");

class NormGradient final : public RowGradient {
 public:
  NormGradient(const NormGradientInputs& in, const Tensor& dx, const NormGradientOptions& options,
               int axis)
      : RowGradient(dx.shape, axis),
        options_(options),
        dy_(grid().input(in.dy)),
        x1_(grid().input(in.x1)),
        x2_(grid().input(in.x2)),
        dsum_(grid().input(in.dsum)),
        dx_(grid().output(dx)) {}

 private:
  void compute(const Tile& tile, const Tables& parameters, const Tables& sums,
               float* row) const override {
    cpu::norm_gradient({tile[dy_], tile[x1_], tile[x2_], tile[dsum_], tile[dx_], parameters[0],
                        parameters[1], sums[0], sums[1], sums[2], row, options_.is_rms,
                        options_.epsilon, static_cast<float>(options_.gamma_offset)},
                       tile.extent);
  }

  const NormGradientOptions& options_;
  Slot dy_, x1_, x2_, dsum_, dx_;
};

}  // namespace

void norm_backward(const NormGradientInputs& in, const NormGradients& out,
                   const NormGradientOptions& options, const Context& context) {
  const Shape shape = infer_rms_norm({in.x1}, {options.epsilon, options.axis}).shape;
  const int axis = options.axis < 0 ? options.axis + shape.rank() : options.axis;
  kNormBackward.required({"dy", in.dy});
  kNormBackward.required({"dx", out.dx});
  for (const ConstTensor& rows : {in.dy, in.x2, in.dsum, ConstTensor(out.dx)}) {
    kNormBackward.floats({"each of dy, x2, dsum and dx", rows}, shape);
  }
  for (const ConstTensor& row :
       std::array<ConstTensor, 5>{in.gamma, in.bias, out.dgamma, out.dbeta, out.dbias}) {
    kNormBackward.floats({"each parameter", row}, shape.slice(axis, shape.rank()));
  }
  kNormBackward.memory({{"dy", in.dy}, {"x1", in.x1}, {"x2", in.x2}, {"dsum", in.dsum}},
                       {{"dx", out.dx, out.dx, false}}, context);
  NormGradient(in, out.dx, options, axis)
      .run(kNormBackward, {in.gamma, in.bias}, {out.dgamma, out.dbeta, out.dbias}, context);
}

}  // namespace onepass
