#include "cpu/quantize/quantize_kernels.h"
#include "cpu/rows/row_operator.h"
#include "onepass/quant.h"
#include "schema/quantize.h"

namespace onepass {
namespace {

class DequantOperator final : public RowOperator {
 public:
  DequantOperator(const DequantizeInputs& in, const Tensor& x, QuantType type)
      : RowOperator(x.shape, x.shape.rank() - 1, {.per_element = 0.1, .reduces = false}),
        type_(type),
        quantized_(grid().input(in.y, type == QuantType::kInt4)),
        scale_(x.shape[-1] == 0 ? kAbsent : grid().scalars(in.scale)),
        x_(grid().output(x)) {}

  void apply(const Tile& tile, cpu::RowStates /*states*/) const override {
    cpu::dequantize({tile[quantized_], type_, tile[scale_], tile[x_]}, tile.extent);
  }

 private:
  QuantType type_;
  Slot quantized_, scale_, x_;
};

}  // namespace

void dequantize(const DequantizeInputs& in, const Tensor& x, const DequantizeOptions& options,
                const Context& context) {
  const TensorType type = infer_dequantize(in, options);
  kDequantize.memory({{"y", in.y}, {"scale", in.scale}}, {{"x", x, type, false}}, context);
  DequantOperator(in, x, source_type(in.y.dtype, options)).run(kDequantize, in.y, context);
}

}  // namespace onepass
