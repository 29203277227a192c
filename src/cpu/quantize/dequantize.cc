#include "base/checker.h"
#include "cpu/quantize/quantize_kernels.h"
#include "cpu/rows/row_operator.h"
#include "onepass/quant.h"
#include "schema/quant_format.h"

namespace onepass {
namespace {

constexpr Checker kCheck("dequantize");

QuantType source_type(DType dtype, const DequantizeOptions& options) {
  if (options.src_type) {
    const DType storage = format_of(kCheck, "src_type", *options.src_type).storage;
    if (dtype != storage) {
      kCheck.bad_type("y must be ", storage, " for src_type ", name_of(*options.src_type), ", got ",
                      dtype);
    }
    return *options.src_type;
  }
  if (dtype == DType::kInt8) return QuantType::kInt8;
  if (dtype == DType::kFloat8E4M3FN) return QuantType::kFloat8E4M3FN;
  if (dtype == DType::kFloat8E5M2) return QuantType::kFloat8E5M2;
  if (dtype == DType::kUInt8)
    kCheck.bad_value("src_type must say whether a uint8 y holds int4 or hifloat8");
  kCheck.bad_type("y must be int8, uint8, float8_e4m3fn or float8_e5m2, got ", dtype);
}

class DequantOperator final : public RowOperator {
 public:
  DequantOperator(const DequantizeInputs& in, const Tensor& x, QuantType type)
      : RowOperator(x.shape, x.shape.rank() - 1, {.per_element = 0.1, .reduces = false}),
        type_(type),
        codes_(grid().input(in.y, type == QuantType::kInt4)),
        scale_(x.shape[-1] == 0 ? kAbsent : grid().scalars(in.scale)),
        x_(grid().output(x)) {}

  void apply(const Tile& tile, cpu::RowStates /*states*/) const override {
    cpu::dequantize({tile[codes_], type_, tile[scale_], tile[x_]}, tile.extent);
  }

 private:
  QuantType type_;
  Slot codes_, scale_, x_;
};

}  // namespace

TensorType infer_dequantize(const DequantizeInputs& in, const DequantizeOptions& options) {
  kCheck.required({"y", in.y});
  kCheck.required({"scale", in.scale});
  const QuantType type = source_type(in.y.dtype, options);
  if (in.scale.dtype != DType::kFloat32)
    kCheck.bad_type("scale must be float32, got ", in.scale.dtype);
  const Shape& codes = in.y.shape;
  if (codes.rank() == 0) kCheck.bad_value("y must have at least one axis, got a scalar");
  kCheck.fits("y", codes);
  Shape shape = kCheck.matches({"scale", in.scale}, codes.slice(0, codes.rank() - 1));
  shape.push_back(type == QuantType::kInt4 && codes[-1] != kUnknown ? 2 * codes[-1] : codes[-1]);
  return {DType::kFloat32, shape};
}

void dequantize(const DequantizeInputs& in, const Tensor& x, const DequantizeOptions& options,
                const Context& context) {
  const TensorType type = infer_dequantize(in, options);
  kCheck.memory({{"y", in.y}, {"scale", in.scale}}, {{"x", x, type, false}}, context);
  DequantOperator(in, x, source_type(in.y.dtype, options)).run(kCheck, in.y, context);
}

}  // namespace onepass
