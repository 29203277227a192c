#include "schema/weights.h"

namespace onepass {

bool wants_int8(const Checker& check, std::optional<QuantType> quantize) {
  if (quantize && *quantize != QuantType::kInt8) {
    check.bad_value("quantize must be int8 or left out, got ", name_of(*quantize));
  }
  return quantize.has_value();
}

void check_weight_types(const Checker& check, Argument weights, Argument scales) {
  if (weights.tensor.dtype != DType::kInt8) {
    check.floating(weights);
    if (scales.tensor) check.bad_type(scales.name, " needs an int8 ", weights.name);
  } else if (!scales.tensor) {
    check.bad_type(weights.name, " must be float32, float16 or bfloat16, or come with ",
                   scales.name, ", got int8");
  } else if (scales.tensor.dtype != DType::kFloat32) {
    check.bad_type(scales.name, " must be float32, got ", scales.tensor.dtype);
  }
}

void check_int8_depth(const Checker& check, std::string_view name, std::int64_t depth) {
  if (depth > kMaxInt8Depth) {
    check.bad_value(name, " must take at most ", kMaxInt8Depth, " inputs in int8, got ", depth);
  }
}

}  // namespace onepass
